"""Split running text into passages: paragraphs, parts of a long paragraph, or single lines."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from headwise.system.errors import HeadwiseError
from headwise.system.reading import BYTE_ORDER_MARK, Line, Pause
from headwise.trees.sentence import MAX_CHARACTERS, validate_sentence_size

PASSAGE_LENGTH = 20_000  # characters, after which a paragraph is split
WORD_SEPARATOR = regex.compile(r"[\s\p{Sentence_Terminal}]")  # some scripts have no spaces
BLANK_LINE = regex.compile(r"[\s\p{Default_Ignorable_Code_Point}]+")
LINE_BREAK = re.compile(r"\r\n?|\n")


class Passage(NamedTuple):
    text: str
    name: str  # of the file
    line_number: int  # where the text starts in the file
    offset: int  # the same, in characters
    starts_paragraph: bool = False
    is_continued: bool = False  # the paragraph continues in the next passage
    is_single_sentence: bool = False
    document_index: int = 0  # for a caller that segments several documents together

    def slice_from(self, start: int) -> "Passage":
        """Return the passage from text[start] on."""
        return self._replace(
            text=self.text[start:],
            line_number=self.line_number + len(LINE_BREAK.findall(self.text, 0, start)),
            offset=self.offset + start,
            starts_paragraph=False,
        )


def split_passages(lines: Iterable[Line | Pause], name: str) -> Iterator[Passage | Pause]:
    """End a passage at a blank line, or at a pause of a terminal.

    A Pause is forwarded unless the last passage is continued.
    """
    buffer: list[str] = []
    buffer_length = 0
    passage = Passage("", name, line_number=1, offset=0, starts_paragraph=True)  # of the buffer
    is_continued = False
    offset = 0
    line_number = 0
    for item in lines:
        if isinstance(item, Pause):
            is_blank = False
            ends_passage = item.is_terminal
        else:
            is_whole_line = item[0] != line_number  # a long line comes in several chunks
            line_number, line = item
            _validate_word_length(line, f"{name}, line {line_number}")
            is_blank = is_whole_line and bool(BLANK_LINE.fullmatch(line))
            ends_passage = is_blank

            for start in range(0, len(line), PASSAGE_LENGTH):
                if buffer_length >= PASSAGE_LENGTH:
                    yield passage._replace(text="".join(buffer), is_continued=True)
                    is_continued = True
                    passage = Passage("", name, line_number, offset)
                    buffer = []
                    buffer_length = 0
                part = line[start : start + PASSAGE_LENGTH]
                buffer.append(" " if is_blank else _replace_byte_order_marks(part))
                buffer_length += len(part)
                offset += len(part)

        if ends_passage:
            if buffer:
                yield passage._replace(text="".join(buffer))
            is_continued = False
            starts_paragraph = is_blank or (passage.starts_paragraph and not buffer)
            passage = Passage("", name, line_number + 1, offset, starts_paragraph)
            buffer = []
            buffer_length = 0
        if isinstance(item, Pause) and not is_continued:
            yield item
    if buffer:
        yield passage._replace(text="".join(buffer))


def split_lines(lines: Iterable[Line | Pause], name: str) -> Iterator[Passage | Pause]:
    """Make a passage with a single sentence of each line."""
    offset = 0
    for item in lines:
        if isinstance(item, Pause):
            yield item
            continue
        line_number, line = item
        validate_sentence_size(line.split(), f"{name}, line {line_number}")
        if not BLANK_LINE.fullmatch(line):
            text = _replace_byte_order_marks(line)
            yield Passage(text, name, line_number, offset, is_single_sentence=True)
        offset += len(line)


def _replace_byte_order_marks(text: str) -> str:
    """One starts each part of a concatenated file. A space in its position preserves offsets."""
    return text.replace(BYTE_ORDER_MARK, " ")


def _validate_word_length(line: str, location: str) -> None:
    if len(line) > MAX_CHARACTERS and max(map(len, WORD_SEPARATOR.split(line))) > MAX_CHARACTERS:
        raise HeadwiseError(
            f"{location}: the text exceeds the limit of {MAX_CHARACTERS:,} characters without a "
            "space or a full stop."
        )
