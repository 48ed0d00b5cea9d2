"""Build sentences from the boundary type that follows each character."""

import unicodedata
from typing import NamedTuple

import numpy as np

from headwise.data.text import LINE_BREAK, Passage
from headwise.segmenter.characters import Characters
from headwise.segmenter.layout import SOFT_BREAK
from headwise.trees.relations import UNKNOWN
from headwise.trees.sentence import Sentence

# Each boundary type implies the previous ones. WORD occurs inside a token such as "don't".
NO_BOUNDARY, WORD, TOKEN, SENTENCE = range(4)
MAX_SENTENCE_LENGTH = 1500  # code points; a longer sentence is split, to fit the parser's limits


class Boundaries(NamedTuple):
    types: np.ndarray  # one per character
    # By the index of its last character, the words of each token that is not their concatenation.
    expansions: dict[int, list[str]]
    space_after: np.ndarray | None = None  # if it differs from that of the Characters


def build_sentences(
    passage: Passage, characters: Characters, boundaries: Boundaries, normalize: bool
) -> list[Sentence]:
    """With `normalize`, the words are in NFC. Otherwise they have the text's exact characters."""
    if not characters.normalized:
        return []
    types = boundaries.types.copy()
    if passage.is_single_sentence:
        types = types.clip(max=TOKEN)
    types[-1] = SENTENCE
    if not passage.is_single_sentence:
        _split_long_sentences(types, characters)

    last_indices = np.flatnonzero(types >= WORD)  # of each word's last character
    first_indices = np.concatenate([[0], last_indices[:-1] + 1])
    starts = characters.starts[first_indices].tolist()
    ends = characters.ends[last_indices].tolist()
    spaces = characters.space_after if boundaries.space_after is None else boundaries.space_after
    space_after = spaces[last_indices].tolist()
    word_types = types[last_indices].tolist()

    def get_form(start: int, end: int) -> str:
        form = passage.text[start:end]
        if not form.isalnum():  # it may contain whitespace
            form = " ".join(SOFT_BREAK.sub("", form).split())
        return unicodedata.normalize("NFC", form) if normalize else form

    sentences = []
    builder = _SentenceBuilder()
    line_number = passage.line_number
    line_offset = 0  # up to which line breaks have been counted
    first_word = 0  # of the current token
    for k, last_index in enumerate(last_indices.tolist()):
        if word_types[k] == WORD:
            continue
        token = get_form(starts[first_word], ends[k])
        words = [token]
        if last_index in boundaries.expansions:
            words = boundaries.expansions[last_index]
        elif k > first_word and " " not in token:
            words = [get_form(starts[i], ends[i]) for i in range(first_word, k + 1)]
        span = (passage.offset + starts[first_word], passage.offset + ends[k])
        builder.add_token(token, words, span, space_after[k])
        first_word = k + 1
        if word_types[k] == SENTENCE:
            sentence_start = builder.spans[0][0] - passage.offset
            line_number += len(LINE_BREAK.findall(passage.text, line_offset, sentence_start))
            line_offset = sentence_start
            sentences.append(builder.build_sentence(f"{passage.name}, line {line_number}"))
            builder = _SentenceBuilder()

    if passage.starts_paragraph:
        sentences[0].comments.insert(0, "# newpar")
    return sentences


class _SentenceBuilder:
    def __init__(self) -> None:
        self.text_parts: list[str] = []
        self.words: list[str] = []
        self.misc: list[str] = []
        self.spans: list[tuple[int, int]] = []
        self.multiword_tokens: list[list[str]] = []

    def add_token(
        self, token: str, words: list[str], span: tuple[int, int], space_after: bool
    ) -> None:
        misc = UNKNOWN if space_after else "SpaceAfter=No"
        if len(words) > 1:
            id_range = f"{len(self.words) + 1}-{len(self.words) + len(words)}"
            self.multiword_tokens.append([id_range, token, *[UNKNOWN] * 7, misc])
            misc = UNKNOWN
        self.text_parts.append(token + " " if space_after else token)
        for word in words:
            self.words.append(word)
            self.misc.append(misc)
            self.spans.append(span)

    def build_sentence(self, source_location: str) -> Sentence:
        return Sentence(
            words=self.words,
            misc=self.misc,
            comments=[f"# text = {''.join(self.text_parts).rstrip()}"],
            multiword_tokens=self.multiword_tokens,
            spans=self.spans,
            source_location=source_location,
        )


def _split_long_sentences(types: np.ndarray, characters: Characters) -> None:
    """Split after the last token that fits, or inside the first token if none fits."""
    lengths = np.cumsum(characters.ends - characters.starts)
    first = 0
    for last in np.flatnonzero(types == SENTENCE).tolist():
        while lengths[last] - lengths[first] > MAX_SENTENCE_LENGTH:
            stop = int(np.searchsorted(lengths, lengths[first] + MAX_SENTENCE_LENGTH))
            token_ends = np.flatnonzero(types[first:stop] == TOKEN)
            split_index = first + int(token_ends[-1]) if len(token_ends) else stop - 1
            types[split_index] = SENTENCE
            first = split_index + 1
        first = last + 1
