"""Split text into user-perceived characters, the units that segmentation never divides."""

import unicodedata
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import regex

from headwise.data.text import LINE_BREAK
from headwise.segmenter.layout import find_heading_spans, find_soft_breaks

SPACE = r"[\s\x1c-\x1f]"  # as defined by str.split
INVISIBLE = rf"[[\p{{Default_Ignorable_Code_Point}}\p{{Cc}}]--{SPACE}]"
# A grapheme cluster, the invisible code points around it, and its trailing whitespace.
CHARACTER = regex.compile(
    rf"""
    (?: (?:{INVISIBLE}{SPACE}*+)*+  (?:\p{{GCB=Prepend}}|\X)
        (?:(?:{SPACE}*+{INVISIBLE})++(?={SPACE}*+$) | {INVISIBLE}*+)
      | (?:{SPACE}*+{INVISIBLE})++  # a text with nothing visible
    )
    {SPACE}*+""",
    regex.VERSION1 | regex.VERBOSE,
)
NON_PRINTING = regex.compile(f"{INVISIBLE}|{SPACE}", regex.VERSION1)
MAX_CODE_POINTS = 8  # per normalized character


class Characters(NamedTuple):
    """The characters of a text. Whitespace is represented only by `space_after`."""

    normalized: list[str]  # the input of the models
    starts: np.ndarray  # text[start:end] is the original character
    ends: np.ndarray
    space_after: np.ndarray  # also true at the end of the text
    is_soft_break: np.ndarray  # whether that space is a line break inside unspaced text
    heading_lengths: np.ndarray  # at the last character of a possible heading; elsewhere 0

    @classmethod
    def from_text(cls, text: str) -> Self:
        start = len(text) - len(text.lstrip())
        matches = CHARACTER.findall(text, start)
        originals = list(map(str.rstrip, matches))
        lengths = np.fromiter(map(len, originals), np.int64)
        space_lengths = np.fromiter(map(len, matches), np.int64) - lengths
        ends = start + np.cumsum(lengths + space_lengths) - space_lengths
        space_after = space_lengths > 0
        space_after[-1:] = True
        starts = ends - lengths

        is_soft_break = np.zeros(len(ends), bool)
        heading_lengths = np.zeros(len(ends), np.int64)
        if LINE_BREAK.search(text.strip()):
            is_soft_break = np.isin(ends, find_soft_breaks(text))
            for line_start, line_end in find_heading_spans(text):
                first, stop = np.searchsorted(starts, [line_start, line_end])
                heading_lengths[stop - 1] = stop - first
        normalized = list(map(_normalize_character, originals))
        return cls(normalized, starts, ends, space_after, is_soft_break, heading_lengths)

    def select_span(self, span: slice) -> "Characters":
        return Characters._make(field[span] for field in self)  # type: ignore[index]

    def simplify_typography(self) -> "Characters":
        """Replace ’ by ', and remove the soft line breaks."""
        normalized = ["'" if character == "’" else character for character in self.normalized]
        space_after = self.space_after & ~self.is_soft_break
        return self._replace(normalized=normalized, space_after=space_after)

    def join_text(self) -> tuple[str, np.ndarray]:
        """Return the normalized text with single spaces, and each character's end offset in it."""
        pairs = zip(self.normalized, self.space_after.tolist(), strict=True)
        parts = [character + " " if has_space else character for character, has_space in pairs]
        ends = np.cumsum(list(map(len, parts)))
        return "".join(parts).rstrip(" "), np.where(self.space_after, ends - 1, ends)


@lru_cache(maxsize=50_000)
def _normalize_character(character: str) -> str:
    visible = NON_PRINTING.sub("", character) or "?"
    return unicodedata.normalize("NFC", visible[: 4 * MAX_CODE_POINTS])[:MAX_CODE_POINTS]
