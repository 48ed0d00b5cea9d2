"""Validate the words and texts that are passed to a Parser."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from headwise.data.text import Passage, split_passages
from headwise.system.errors import HeadwiseError
from headwise.trees.sentence import Sentence, is_word_sequence


def convert_words(words: Any, location: str) -> Sentence:
    if not is_word_sequence(words) or not len(words):
        advice = " For a string, use parse_text." if isinstance(words, str) else ""
        raise HeadwiseError(f"{location} must be a list of words, not {words!r:.80}.{advice}")
    _validate_unicode("".join(words), location)
    return Sentence(list(map(str, words)), source_location=location)


def copy_sentence(sentence: Any, location: str) -> Sentence:
    """Return a copy that shares no list with `sentence`."""
    if not isinstance(sentence, Sentence):
        raise HeadwiseError(f"{location} must be a Sentence, not {sentence!r:.80}.")
    _validate_unicode("".join(sentence.words), location)
    return replace(
        sentence,
        comments=list(sentence.comments),
        multiword_tokens=[list(row) for row in sentence.multiword_tokens],
        empty_nodes=[list(row) for row in sentence.empty_nodes],
        spans=list(sentence.spans),
        source_location=sentence.source_location or location,
    )


def convert_text(text: Any, name: str) -> Iterator[Passage]:
    if not isinstance(text, str):
        raise HeadwiseError(f"{name} must be a string, not {text!r:.80}.")
    _validate_unicode(text, name)
    lines = enumerate(io.StringIO(text, newline=""), start=1)
    return (item for item in split_passages(lines, name) if isinstance(item, Passage))


def _validate_unicode(text: str, location: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise HeadwiseError(
            f"{location} contains the lone surrogate {text[error.start]!r}. "
            "The text was probably decoded with the wrong encoding."
        ) from None
