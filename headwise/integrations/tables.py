"""A table with one row per word."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from headwise.trees.sentence import Sentence, Word

if TYPE_CHECKING:
    import pandas

TABLE_COLUMNS = (
    *("document", "sent_id", "text"),
    *Word._fields,
    *("head_form", "head_lemma", "head_upos"),
)


def to_dataframe(sentences: Iterable[Sentence]) -> "pandas.DataFrame":
    """Return a DataFrame with one row per word of `sentences`, and the columns TABLE_COLUMNS."""
    import pandas  # slow to import

    if isinstance(sentences, Sentence):
        sentences = [sentences]
    table = pandas.DataFrame(list(iterate_rows(sentences)), columns=TABLE_COLUMNS)
    return table.astype(dict.fromkeys(["id", "head", "start", "end"], "Int64"))


def iterate_rows(sentences: Iterable[Sentence]) -> Iterator[tuple]:
    """The document is the last `# newdoc id` in the sentence's file, or else that file's name."""
    file_name = None
    document = ""
    for number, sentence in enumerate(sentences, start=1):
        sentence_file = sentence.source_location.rpartition(", line ")[0]
        if sentence.words and sentence_file != file_name:
            file_name = sentence_file
            document = file_name
        document = sentence.get_comment("newdoc id") or document
        sentence_values = (document, sentence.get_comment("sent_id") or str(number), sentence.text)
        words = list(sentence)
        for word in words:
            head = words[word.head - 1] if word.head else None
            head_values = (head.form, head.lemma, head.upos) if head else (None, None, None)
            yield (*sentence_values, *word, *head_values)
