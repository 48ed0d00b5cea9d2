"""The trained segmenter, which finds the boundaries of words, tokens and sentences in raw text."""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
import regex
import torch
from pydantic import BaseModel, Field, NonNegativeInt

from headwise.config import Config
from headwise.encoder.batches import group_by_length
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.encoder.windows import Window, make_windows
from headwise.segmenter.boundaries import SENTENCE, TOKEN, Boundaries
from headwise.segmenter.characters import Characters
from headwise.segmenter.network import BoundaryTagger, TaggerInput, make_inputs
from headwise.system.device import halve_on_memory_error, scale_batch_limit
from headwise.system.precision import resolve_precision

WIDTH = 96
WINDOW_SIZE = 400  # characters
WINDOW_MARGIN = 40
BATCH_SIZE = 24  # windows, on a CPU
PUNCTUATION = regex.compile(r"[\p{P}--[\p{Pd}\p{Pc}']]", regex.VERSION1)  # that no word contains
TERMINATOR = regex.compile(r"\p{Sentence_Terminal}")

ExpansionTable = dict[str, list[str]]  # "du" is "de" and "le"
LanguageGetter = Callable[[str], str | None]  # from the text of a sentence


class SegmenterSettings(BaseModel):
    version: Literal[1, 2] = 1  # 1 ignores line breaks, and distinguishes ’ from '
    encoder_layers: NonNegativeInt
    width: Annotated[int, Field(ge=2, le=1024)] = WIDTH  # of a character's state
    spaces_in_tokens: bool  # as in Vietnamese
    expansions: ExpansionTable  # if the treebank has one language
    expansions_by_language: dict[str, ExpansionTable] = {}  # if it has several
    splits_punctuation: bool = False  # by rule, because the treebank could not teach that
    is_inherited: bool = False  # from init_from, and not yet trained on the run's own treebank

    def get_expansions(self, language: str | None) -> ExpansionTable:
        return self.expansions_by_language.get(language or "", self.expansions)


class Segmenter:
    def __init__(
        self,
        settings: SegmenterSettings,
        config: Config,
        tokenizer: SubwordTokenizer,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.device = device
        config = config.copy_with(encoder_layers=settings.encoder_layers, finetune_layers=0)
        dtype = resolve_precision(config.precision, device).segmenter_dtype
        self.tagger = BoundaryTagger(config, settings.width, dtype).to(device)

    @torch.no_grad()
    def find_boundaries(
        self, texts: list[Characters], get_language: LanguageGetter
    ) -> list[Boundaries]:
        if self.settings.version > 1:
            texts = [text.simplify_typography() for text in texts]
        windows = [(i, window) for i, text in enumerate(texts) for window in split_windows(text)]
        window_texts = [texts[i].select_span(window.span) for i, window in windows]
        inputs = make_inputs(window_texts, self.tokenizer)
        scores = [np.zeros((len(text.normalized), 4), np.float32) for text in texts]
        expand_flags = [np.zeros(len(text.normalized), bool) for text in texts]

        self.tagger.eval()
        lengths = [len(item.classes) for item in inputs]
        batch_size = scale_batch_limit(BATCH_SIZE, self.device)
        for group in group_by_length(lengths, batch_size, self.device):
            rows = halve_on_memory_error(self._score_windows, [inputs[j] for j in group])
            for j, row in zip(group, rows, strict=True):
                i, (span, core) = windows[j]
                scores[i][span][core] = row[core, :4]
                expand_flags[i][span][core] = row[core, 5] > row[core, 4]

        results = []
        for text, text_scores, flags in zip(texts, scores, expand_flags, strict=True):
            types = self._decode_types(text, text_scores)
            expansions = self._expand_tokens(text, types, flags, get_language)
            results.append(Boundaries(types, expansions, text.space_after))
        return results

    def _score_windows(self, inputs: list[TaggerInput]) -> list[np.ndarray]:
        """Return (characters, 6) for each window: the boundary scores, then the expand scores."""
        rows = torch.cat(self.tagger(inputs), dim=2).cpu().numpy()
        return [row[: len(item.classes)] for row, item in zip(rows, inputs, strict=True)]

    def _decode_types(self, text: Characters, scores: np.ndarray) -> np.ndarray:
        if not self.settings.spaces_in_tokens:
            scores[text.space_after, :TOKEN] = -np.inf
        scores[-1:, :TOKEN] = -np.inf
        types = scores.argmax(axis=1)
        if self.settings.splits_punctuation:
            _split_punctuation(text, types)
        if self.settings.version > 1:
            for last in np.flatnonzero(text.heading_lengths).tolist():
                previous = last - text.heading_lengths[last]
                if previous < 0 or types[previous] == SENTENCE:  # a heading starts a sentence
                    types[last] = SENTENCE
        return types

    def _expand_tokens(
        self, text: Characters, types: np.ndarray, flags: np.ndarray, get_language: LanguageGetter
    ) -> dict[int, list[str]]:
        def get_text(start: int, stop: int) -> str:
            return text.select_span(slice(start, stop)).join_text()[0]

        token_starts = np.concatenate([[0], np.flatnonzero(types >= TOKEN) + 1])
        sentence_starts = [0, *(np.flatnonzero(types[:-1] == SENTENCE) + 1).tolist(), len(types)]
        is_expanded = flags & (types >= TOKEN)
        expansions = {}
        for start, stop in pairwise(sentence_starts) if is_expanded.any() else []:
            last_indices = start + np.flatnonzero(is_expanded[start:stop])
            needs_language = len(last_indices) and self.settings.expansions_by_language
            language = get_language(get_text(start, stop)) if needs_language else None
            table = self.settings.get_expansions(language)
            for last in last_indices.tolist():
                token = get_text(token_starts[token_starts.searchsorted(last + 1) - 1], last + 1)
                if words := table.get(token.lower()):
                    expansions[last] = _copy_case(token, words)
        return expansions


def split_windows(text: Characters) -> list[Window]:
    if not text.normalized:
        return []
    return make_windows(len(text.normalized), WINDOW_SIZE, WINDOW_MARGIN)


def _split_punctuation(text: Characters, types: np.ndarray) -> None:
    """Make a token of each punctuation mark, except inside a word or a number."""
    is_mark = [bool(PUNCTUATION.match(character)) for character in text.normalized]
    for i in np.flatnonzero(is_mark).tolist():
        follows_letter = i > 0 and not text.space_after[i - 1] and not is_mark[i - 1]
        precedes_letter = i + 1 < len(types) and not text.space_after[i] and not is_mark[i + 1]
        if follows_letter and precedes_letter and text.normalized[i].isascii():
            continue
        if i > 0:
            types[i - 1] = max(types[i - 1], TOKEN) if text.space_after[i - 1] else TOKEN
        ends_sentence = text.space_after[i] and TERMINATOR.match(text.normalized[i])
        types[i] = SENTENCE if ends_sentence else max(types[i], TOKEN)


def _copy_case(token: str, words: list[str]) -> list[str]:
    if len(token) > 1 and token.isupper():
        return [word.upper() for word in words]
    if token[0].isupper():
        return [words[0].capitalize(), *words[1:]]
    return words
