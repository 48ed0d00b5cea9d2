import pytest

from headwise import HeadwiseError, Sentence

SENTENCE = Sentence(["Cows", "eat", "grass"], [2, 0, 2], tags=["NOUN", "VERB", "NOUN"])


@pytest.mark.parametrize("words", ["hello", None, {"a"}, ["a", 1]])
def test_invalid_words(words):
    with pytest.raises(HeadwiseError, match="words must be a list of str"):
        Sentence(words)


@pytest.mark.parametrize("column", ["heads", "labels", "tags", "feats", "misc", "spans"])
def test_unequal_columns(column):
    with pytest.raises(HeadwiseError, match=rf"len\({column}\) is 1, but len\(words\) is 2"):
        Sentence(["a", "b"], **{column: [0]})


def test_string_as_column():
    with pytest.raises(HeadwiseError, match="tags must be a list"):
        Sentence(["a"], tags="X")


def test_indexing():
    assert (SENTENCE[0].id, SENTENCE[0].form, SENTENCE[0].head) == (1, "Cows", 2)
    assert (SENTENCE[-1].id, SENTENCE[-1].form) == (3, "grass")
    assert SENTENCE[1:] == list(SENTENCE)[1:]
    with pytest.raises(IndexError):
        SENTENCE[3]


def test_columns_are_copied():
    words = ["a"]
    Sentence(words).words[0] = "b"
    assert words == ["a"]


@pytest.mark.parametrize(
    ("misc", "expected"),
    [("SpaceAfter=No", "ab"), ("A=1|SpaceAfter=No", "ab"), ("CorrectSpaceAfter=No", "a b")],
)
def test_space_after(misc, expected):
    assert Sentence(["a", "b"], misc=[misc, "_"]).text == expected
