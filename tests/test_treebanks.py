import random
import re
import shutil
from pathlib import Path

import pytest
from conftest import SAMPLE, UD, get_basic_columns, is_valid_ud, load_data, needs_ud

from headwise import HeadwiseError, Sentence
from headwise.conllu import read_conllu, read_sentences, write_conllu
from headwise.system.reading import TextFile

TEXT = """\
# text = Don't # go
1-2	Don't	_	_	_	_	_	_	_	_
1	Do	do	AUX	_	_	4	aux	_	_
2	n't	not	PART	_	_	4	advmod	_	_
2.1	you	you	PRON	_	_	_	_	4:nsubj	_
3	#	#	SYM	_	_	4	dep	_	_
4	go\u2028on now	go	VERB	_	_	0	root	_	_

1	_	_	X	_	_	0	root	_	_

"""
SENTENCES = [
    Sentence(
        ["Do", "n't", "#", "go\u2028on now"],
        [4, 4, 4, 0],
        ["aux", "advmod", "dep", "root"],
        ["AUX", "PART", "SYM", "VERB"],
    ),
    Sentence(["_"], [0], ["root"], ["X"]),
]


def parse_conllu(text, encoding="utf-8"):
    Path("x.conllu").write_bytes(text.encode(encoding))
    return read_conllu(Path("x.conllu"))


@pytest.mark.parametrize(
    "text",
    [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.strip(), f"\n \n{TEXT}\n\n"],
    ids=["clean", "bom", "crlf", "no last blank line", "more blank lines"],
)
def test_file_variants(text):
    assert get_basic_columns(parse_conllu(text)) == get_basic_columns(SENTENCES)
    assert "".join(f"{sentence}\n" for sentence in parse_conllu(text)) == TEXT


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4\taux", "9\taux", "line 3: HEAD must be"),
        ("4\taux", "-1\taux", "line 3: HEAD must be"),
        ("4\taux", "1\taux", "line 3: the heads form a cycle"),
        ("4\taux", "0\taux", "line 7: a second word with HEAD 0"),
        ("\tAUX\t", " AUX ", "line 3: expected 10 columns"),
        ("\n\n1\t_", "\n1\t_", "line 8: expected word 5 or a blank line"),
    ],
)
def test_error_location(old, new, message):
    with pytest.raises(HeadwiseError, match=f"x.conllu, {message}"):
        parse_conllu(TEXT.replace(old, new))


def test_rejects_latin_1():
    with pytest.raises(HeadwiseError, match="line 3: not UTF-8"):
        parse_conllu(TEXT.replace("AUX", "ÄUX").replace("\u2028", ""), "latin-1")


def test_fuzzed_text():
    rng = random.Random(0)
    error_count = 0
    for _ in range(500):
        index = rng.randrange(len(TEXT))
        text = TEXT[:index] + rng.choice("\t\n#-._09²") + TEXT[index + rng.randrange(3) :]
        try:
            sentences = parse_conllu(text)
        except HeadwiseError:
            error_count += 1
            continue
        for sentence in sentences:
            assert sentence.heads.count(0) == 1 or None in sentence.heads
            assert all(head is None or head <= len(sentence) for head in sentence.heads)
    assert 0 < error_count < 500


def test_limits_select_fixed_subset():
    whole, part = load_data("sample"), load_data("sample", 30, 10)
    assert (len(part.train), len(part.dev)) == (30, 10)
    assert all(s in whole.train for s in part.train) and part.train != whole.train[:30]
    assert load_data("sample", 60, 10).train[:30] == part.train
    assert len(load_data("sample", 10**6).train) == len(whole.train)


def test_missing_train_split():
    Path("ud").mkdir()
    with pytest.raises(HeadwiseError, match="no train split"):
        load_data("ud")


def test_missing_dev_split_is_held_out(capsys):
    Path("ud").mkdir()
    shutil.copy(SAMPLE / "en_sample-ud-train.conllu", "ud/train.conllu")
    data = load_data("ud")
    assert "no dev split" in capsys.readouterr().out
    assert sorted(map(str, data.train + data.dev)) == sorted(map(str, load_data("sample").train))
    assert len(data.dev) == 42


def test_empty_dev_split():
    Path("ud").mkdir()
    shutil.copy(SAMPLE / "en_sample-ud-train.conllu", "ud/train.conllu")
    Path("ud/dev.conllu").touch()
    with pytest.raises(HeadwiseError, match="dev.conllu has no sentences"):
        load_data("ud")


def test_partial_annotation_round_trip():
    partial = parse_conllu(TEXT.replace("4\taux", "_\taux").replace("SYM", "_"))
    assert (partial[0].heads, partial[0].labels, partial[0].tags) == (
        [None, 4, 4, 0],
        ["_", "advmod", "dep", "root"],
        ["AUX", "PART", "_", "VERB"],
    )
    write_conllu("copy.conllu", partial)
    assert read_conllu(Path("copy.conllu")) == partial


def test_several_treebanks():
    Path("ud").mkdir()
    write_conllu("ud/dev.conllu", SENTENCES[:1])
    write_conllu("more.conllu", [SENTENCES[1], Sentence(["nothing", "known"])])
    sample = load_data("sample")
    combined = load_data(["sample", "ud", "more.conllu"])
    assert combined.train == sample.train + SENTENCES[1:]
    assert combined.dev == sample.dev + SENTENCES[:1]


def test_held_out_dev_is_disjoint():
    data = load_data([str(SAMPLE / "en_sample-ud-train.conllu")] * 2)
    assert (len(data.train), len(data.dev)) == (2 * 383, 42)
    assert not any(sentence in data.train for sentence in data.dev)


def test_missing_directory():
    with pytest.raises(HeadwiseError, match="'data/UD_Nothing' is not a directory"):
        load_data("data/UD_Nothing")


@pytest.mark.parametrize("split", ["train", "dev"])
def test_sample_is_valid_ud(split):
    assert is_valid_ud(SAMPLE / f"en_sample-ud-{split}.conllu")


def test_sample_is_marked_model_labelled():
    assert "model-labelled" in load_data("sample").source


def test_sample_has_no_duplicates():
    data = load_data("sample")
    assert len({tuple(sentence.words) for sentence in data.train + data.dev}) == 531


@needs_ud
@pytest.mark.parametrize(
    ("directory", "words"),
    [("UD_English-EWT", [204_577, 25_147]), ("UD_Vietnamese-VTB", [20_215, 26_162])],
)
def test_published_sizes(directory, words):
    data = load_data(str(UD / directory))
    assert [sum(len(s.words) for s in split) for split in (data.train, data.dev)] == words


def test_conll_x():
    Path("ud").mkdir()
    for split in ("train", "dev"):
        lines = (SAMPLE / f"en_sample-ud-{split}.conllu").read_text("utf-8").split("\n")
        rows = [line.split("\t") for line in lines if not re.match(r"#|\d+[-.]", line)]
        text = "\n".join("\t".join(row[:8] + row[6:8]) for row in rows)  # with PHEAD and PDEPREL
        Path(f"ud/{split}.conll").write_text(text, "utf-8")
    assert list(map(get_basic_columns, load_data("ud")[:2])) == list(
        map(get_basic_columns, load_data("sample")[:2])
    )


def test_fuzzed_bytes():
    rng = random.Random(0)
    outcomes = set()
    readers = [read_conllu, lambda path: list(read_sentences(TextFile(path)))]
    for _ in range(600):
        data = bytearray(TEXT.encode())
        for _ in range(rng.randrange(1, 3)):
            index = rng.randrange(len(data))
            start = rng.randrange(len(data))
            noise = [rng.randbytes(1), data[start : start + 40], b"9" * 5000, b"\r", b""]
            data[index : index + rng.randrange(3)] = rng.choice(noise)
        Path("x").write_bytes(data)
        for reader in readers:
            try:
                outcomes.add(type(reader(Path("x"))))
            except HeadwiseError as error:
                outcomes.add(str(error)[:7])
    assert outcomes == {list, "x, line"}


def test_duplicates_stay_in_one_split():
    write_conllu("thrice.conllu", load_data("sample").train[:40] * 3)
    data = load_data("thrice.conllu")
    assert (len(data.train), len(data.dev)) == (108, 12)
    assert not any(sentence in data.train for sentence in data.dev)


def write_parts(suffixes):
    trees = load_data("sample").train
    Path("ud").mkdir()
    write_conllu("ud/xx_big-ud-dev.conllu", SENTENCES)
    for suffix, part in zip(suffixes, [trees[:9], trees[9:]], strict=True):
        write_conllu(f"ud/xx_big-ud-train{suffix}.conllu", part)
    return trees


@pytest.mark.parametrize(
    "suffixes", [["-a", "-b"], ["-a-1", "-a-2"], ["-ca", "-wt0"], ["-c", "-ca"]]
)
def test_train_split_in_parts(suffixes):
    trees = write_parts(suffixes)
    assert load_data("ud").train == trees
    assert load_data(["sample", "ud"]).train == 2 * trees


def test_joined_file_replaces_parts():
    trees = write_parts(["-a", "-b"])
    write_conllu("ud/xx_big-ud-train.conllu", trees)
    assert load_data("ud").train == trees


def test_ambiguous_train_files():
    trees = write_parts(["", "-a"])
    write_conllu("ud/other-train.conllu", trees)
    with pytest.raises(HeadwiseError, match="several train files"):
        load_data("ud")


@pytest.mark.parametrize("suffixes", [["-news", "-wiki"], ["-a", "-wiki"]])
def test_unrecognized_parts_are_not_dropped(suffixes):
    write_parts(suffixes)
    with pytest.raises(HeadwiseError, match="train-(news|wiki).conllu"):
        load_data(["sample", "ud"])


def test_masked_treebank():
    write_conllu(
        "masked.conllu", [Sentence(["_"] * len(s), s.heads) for s in load_data("sample").dev]
    )
    with pytest.raises(HeadwiseError, match="has its words masked"):
        load_data("masked.conllu")


def test_dev_treebank():
    write_conllu("mine.conllu", SENTENCES)
    whole = load_data("sample")
    assert load_data("sample", dev_treebank="mine.conllu")[:2] == (whole.train, SENTENCES)
    assert load_data("mine.conllu", dev_treebank="sample")[:2] == (SENTENCES, whole.dev)


def test_unknown_features_differ_from_none():
    line = "{}\tcats\t_\t{}\t_\t{}\t_\t_\t_\t_\n"
    rows = [
        line.format(1, "NOUN", "Number=Plur"),
        line.format(2, "X", "_"),
        line.format(3, "_", "_"),
    ]
    assert parse_conllu("".join(rows))[0].feats == ["Number=Plur", "_", None]
    assert parse_conllu(line.format(1, "X", "_"))[0].feats == [None]
