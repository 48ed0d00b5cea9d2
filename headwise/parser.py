"""Parser: parse with a saved run, or with an ensemble of runs."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import nn

from headwise.config import Config
from headwise.data.input_validation import convert_text, convert_words, copy_sentence
from headwise.data.text import Passage
from headwise.encoder.encoder import share_feature_stores
from headwise.evaluation.metrics import compute_metrics
from headwise.model import parallel
from headwise.model.ensemble import Ensemble
from headwise.model.parser_model import ParserModel
from headwise.segmenter.boundaries import Boundaries
from headwise.segmenter.characters import Characters
from headwise.segmenter.stream import (
    BoundaryFinder,
    PassageBatch,
    Segmented,
    add_sentence_ids,
    batch_passages,
    segment_batch,
    segment_passages,
)
from headwise.segmenter.trained import Segmenter
from headwise.serialization import loading
from headwise.serialization.lookup import RunPath, read_models
from headwise.serialization.saved_model import SavedModel
from headwise.system.device import limit_kernel_cache, resolve_device
from headwise.system.errors import HeadwiseError, format_command
from headwise.system.precision import resolve_precision
from headwise.system.processes import Result, Task
from headwise.trees.constraints import (
    Keep,
    ValueCounts,
    merge_prediction,
    parse_keep,
    select_columns,
    validate_heads,
)
from headwise.trees.sentence import Sentence

logger = logging.getLogger(__name__)

LANGUAGE_CODE = re.compile("[a-z]{2,3}")
CHUNK_SIZE = 20_000  # words; enough to sort into batches with little padding
MAX_PROCESSES = 1024
KERNEL_CACHE_CAPACITY = 256  # batches are sorted by length, so few kernels are in use at a time
EMBEDDINGS_ONLY_CAPACITY = 640  # such a model has memory to spare, and compiling slows it most


class Parser:
    """Create one with `Parser.load`. `models` has the ParserModel of each run."""

    def __init__(
        self,
        runs: Sequence[RunPath],
        saved_models: list[SavedModel],
        configs: list[Config],
        models: list[ParserModel],
        load_arguments: dict[str, Any],
    ) -> None:
        self.runs = runs
        self.saved_models = saved_models
        self.configs = configs
        self.models = models
        self.load_arguments = load_arguments
        self.segmenter: Segmenter | None = None
        self.has_warned = False  # of a language that the run was not trained on
        self.ensemble = Ensemble(
            models,
            names=[str(saved.directory) for saved in saved_models],
            batchsize=min(config.batchsize for config in configs),  # a scorer may require 1
            temperature=loading.select_temperature(saved_models),
        )

    @classmethod
    def load(
        cls,
        *runs: RunPath,
        cuda_device: str = "0",
        precision: str | None = None,
        encoder: RunPath | Sequence[RunPath] | None = None,
        trust_code: bool = False,
        model: nn.Module | None = None,
        processes: int | None = None,
    ) -> Self:
        """Return a parser for `runs`: directories or Hub ids. Several form an ensemble.

        `cuda_device` and `precision` are as in the config; `precision` defaults to the run's own.
        `encoder` is the new location of a run's encoder, or a list of them.
        A run of your own class needs `trust_code`, or a `model` to load the weights into.
        `processes` is how many work on a long input. On Linux, the default is one per core.
        """
        if processes is not None and processes not in range(1, MAX_PROCESSES + 1):
            raise HeadwiseError(f"processes must be from 1 to {MAX_PROCESSES}, not {processes!r}.")
        overrides = Config.load(None, cuda_device=cuda_device, precision=precision)
        device = resolve_device(overrides.cuda_device)
        saved_models = [saved for run in runs for saved in read_models(run)]
        if not saved_models or (model is not None and len(saved_models) > 1):
            raise HeadwiseError("Parser.load takes one run, or several runs and no model.")
        encoder_names = [encoder] if isinstance(encoder, str | Path) else encoder or []
        encoders = loading.open_encoders(encoder_names, saved_models)
        has_layers = any(saved.config.encoder_layers != 0 for saved in saved_models)
        limit_kernel_cache(KERNEL_CACHE_CAPACITY if has_layers else EMBEDDINGS_ONLY_CAPACITY)

        configs = []
        models = []
        for saved in saved_models:
            config, tokenizer = loading.locate_encoders(saved, encoders)
            requested = overrides.precision if precision else config.precision
            name = resolve_precision(requested, device, from_saved_model=not precision).name
            config = config.copy_with(cuda_device=overrides.cuda_device, precision=name)
            scorer = loading.build_scorer(saved, config, trust_code) if model is None else model
            configs.append(config)
            models.append(loading.load_parser_model(saved, config, scorer, tokenizer, device))
        load_arguments = {
            "cuda_device": cuda_device,
            "precision": precision,
            "encoder": [pretrained.absolute_name for pretrained in encoders],
            "trust_code": trust_code,
            "model": model,
            "processes": processes,
        }
        return cls(runs, saved_models, configs, models, load_arguments)

    def __reduce__(self) -> tuple:
        """Unpickling loads the runs again."""
        directories = [saved.directory for saved in self.saved_models]
        return partial(_reload_parser, directories, self.load_arguments, os.getpid()), ()

    @property
    def languages(self) -> list[str]:
        """The codes of the languages that it was trained on, as far as it knows them."""
        columns = self.ensemble.columns
        return list(columns.vocabulary.languages) if columns else []

    def parse(
        self, sentences: Iterable[list[str]], min_confidence: float = 0, language: str | None = None
    ) -> list[Sentence]:
        """Return a tree for each list of words in `sentences`.

        A head, label or tag whose probability is below `min_confidence` is left unknown.
        `language` is a UD code such as "de". By default, each sentence's language is identified.
        """
        if isinstance(sentences, str):
            raise HeadwiseError("parse takes lists of words. For a string, use parse_text.")
        inputs = [convert_words(words, f"sentence {n}") for n, words in enumerate(sentences, 1)]
        return list(self.predict_trees(self.set_language(inputs, language), min_confidence))

    def parse_text(self, text: str, language: str | None = None) -> list[Sentence]:
        """Segment the raw `text`, and return its parsed sentences, with `spans` into `text`."""
        return self.parse_texts([text], language)[0]

    def parse_texts(
        self, texts: Iterable[str], language: str | None = None
    ) -> list[list[Sentence]]:
        """Return `parse_text` of each of `texts`. They share batches, which is much faster."""
        return self._process_texts(texts, partial(self.stream_passages, language=language))

    def segment_texts(self, texts: Iterable[str]) -> list[list[Sentence]]:
        """Return the sentences of each text, without trees."""
        segment = partial(segment_passages, find_boundaries=self.find_boundaries)
        return self._process_texts(texts, segment)

    def _process_texts(
        self, texts: Iterable[str], process: Callable[[Iterator[Passage]], Iterator[Segmented]]
    ) -> list[list[Sentence]]:
        if isinstance(texts, str):
            raise HeadwiseError("parse_texts takes a list of strings. For one, use parse_text.")
        self.load_segmenter()  # a run without one is rejected even if there is no text
        text_by_name = {f"text {n}": text for n, text in enumerate(texts, start=1)}
        passages = (p for name, text in text_by_name.items() for p in convert_text(text, name))
        documents: dict[str, list[Sentence]] = {name: [] for name in text_by_name}
        for passage, sentences in process(passages):
            documents[passage.name] += sentences
        return [list(add_sentence_ids(document, count(1))) for document in documents.values()]

    def evaluate(self, gold: list[Sentence]) -> dict[str, float]:
        return compute_metrics(gold, self.predict_trees(gold))

    def predict_trees(
        self, sentences: Iterable[Sentence], min_confidence: float = 0, calibrate: bool = True
    ) -> Iterator[Sentence]:
        """Stream a new Sentence for each input. `calibrate` applies to the heads' probabilities."""
        predict = partial(self._predict_chunk, min_confidence=min_confidence, calibrate=calibrate)
        inputs = (select_columns(sentence, ()) for sentence in sentences)
        for trees in self.map_tasks(predict, split_chunks(inputs)):
            self._warn_of_other_language(trees)
            yield from trees

    def annotate_sentences(
        self, sentences: Iterable[Sentence], keep: Keep = None, language: str | None = None
    ) -> list[Sentence]:
        """Return a parsed copy of each of `sentences`, with its comments and MISC.

        The known values in the columns `keep` are constraints, and all else is predicted anew.
        `keep` is "all", "none", or some of heads, labels, upos, xpos, feats and lemmas.
        By default it is the last four.
        """
        copies = [copy_sentence(item, f"sentence {n}") for n, item in enumerate(sentences, 1)]
        return list(self.stream_sentences(copies, keep, language, ValueCounts()))

    def stream_sentences(
        self, sentences: Iterable[Sentence], keep: Keep, language: str | None, counts: ValueCounts
    ) -> Iterator[Sentence]:
        """Like `annotate_sentences`, but it may modify `sentences`, and it adds to `counts`."""
        columns = parse_keep(keep)
        sentences = self.set_language(sentences, language)
        chunks = split_chunks(validate_heads(sentences) if "heads" in columns else sentences)
        for chunk, chunk_counts in self.map_tasks(partial(self._annotate_chunk, columns), chunks):
            counts.add_counts(chunk_counts)
            self._warn_of_other_language(chunk)
            yield from chunk

    def stream_passages(
        self,
        passages: Iterable[Passage],
        language: str | None,
        rules: BoundaryFinder | None = None,
        normalize: bool = False,
    ) -> Iterator[Segmented]:
        """Yield passages with their parsed sentences. `rules` replace the run's segmenter."""
        self.validate_language(language)
        find_boundaries = rules or partial(self.find_boundaries, language=language)
        parse_batch = partial(self._parse_batch, language, find_boundaries, normalize)
        batches = batch_passages(passages, find_boundaries, normalize)
        for passage, sentences in chain.from_iterable(self.map_tasks(parse_batch, batches)):
            self._warn_of_other_language(sentences)
            yield passage, sentences

    def map_tasks(
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[Result]:
        """Like `map`, but in several processes if there are enough `tasks` to gain from that."""
        encoders = [encoder for model in self.models for encoder in model.encoders.values()]
        if self.segmenter:
            encoders.append(self.segmenter.tagger.encoder)
        requested_count = self.load_arguments["processes"]
        return parallel.map_tasks(function, tasks, self.ensemble, encoders, requested_count)

    def _predict_chunk(self, chunk: list[Sentence], **options: Any) -> list[Sentence]:
        """Unlike a method of the ensemble, this can be pickled."""
        return self.ensemble.predict_trees(chunk, **options)

    def _annotate_chunk(
        self, columns: frozenset[str], chunk: list[Sentence]
    ) -> tuple[list[Sentence], ValueCounts]:
        counts = ValueCounts()
        with_words = [sentence for sentence in chunk if sentence.words]
        trees = self.ensemble.predict_trees([select_columns(item, columns) for item in with_words])
        for sentence, tree in zip(with_words, trees, strict=True):
            merge_prediction(sentence, tree, columns, counts)
        return chunk, counts

    def _parse_batch(
        self,
        language: str | None,
        find_boundaries: BoundaryFinder,
        normalize: bool,
        batch: PassageBatch,
    ) -> list[Segmented]:
        segmented = segment_batch(batch, find_boundaries, normalize)
        sentences = chain.from_iterable(sentences for _, sentences in segmented)
        for chunk in split_chunks(self.set_language(sentences, language)):
            self._annotate_chunk(frozenset(), chunk)
        return segmented

    def validate_language(self, language: str | None) -> None:
        if language is not None and not LANGUAGE_CODE.fullmatch(str(language)):
            known = f" The run knows {', '.join(self.languages)}." if self.languages else ""
            raise HeadwiseError(f"language must be a UD code such as de, not {language!r}.{known}")

    def set_language(
        self, sentences: Iterable[Sentence], language: str | None
    ) -> Iterator[Sentence]:
        """Stream the sentences with `language` set, unless it is None."""
        self.validate_language(language)
        for sentence in sentences:
            sentence.language = language or sentence.language
            yield sentence

    def load_segmenter(self) -> Segmenter:
        """Return the segmenter of the first run that has one. It is loaded on first use."""
        if self.segmenter:
            return self.segmenter
        for saved, config, model in zip(self.saved_models, self.configs, self.models, strict=True):
            if saved.metadata.segmenter:
                self.segmenter = loading.load_segmenter(
                    saved, config, model.tokenizer, model.device
                )
                share_feature_stores([*model.encoders.values(), self.segmenter.tagger.encoder])
                return self.segmenter
        run = self.runs[0]
        command = format_command("headwise", "add-segmenter", run)
        raise HeadwiseError(f"{run} has no segmenter for raw text. To add one: {command}")

    def find_boundaries(
        self, texts: list[Characters], language: str | None = None
    ) -> list[Boundaries]:
        def get_language(text: str) -> str | None:
            return language or self.ensemble.identify_language(text)

        with self.ensemble.lock:
            return self.load_segmenter().find_boundaries(texts, get_language)

    def _warn_of_other_language(self, sentences: list[Sentence]) -> None:
        languages = self.languages
        if self.has_warned or len(languages) < 2:
            return
        for sentence in sentences:
            if sentence.words and sentence.language not in languages:
                logger.warning(
                    f"Note: {sentence.source_location or 'a sentence'} is in none of the run's "
                    f"{len(languages)} languages. Such sentences get trees and UPOS, but no lemmas "
                    "or features. If that is wrong, name the language, as in --language de."
                )
                self.has_warned = True
                return


class _UnavailableParser:
    """Defers a loading error to the first call. Raised in unpickling, it would hang a Pool."""

    def __init__(self, error: HeadwiseError) -> None:
        self.error = error

    def __getattr__(self, name: str) -> Any:
        return self.raise_error

    def raise_error(self, *_: Any, **__: Any) -> NoReturn:
        raise self.error


def _reload_parser(directories: list[Path], arguments: dict[str, Any], parent_pid: int) -> Any:
    if os.getpid() == parent_pid:
        return Parser.load(*directories, **arguments)
    torch.set_num_threads(1)  # with more, a forked process can deadlock
    try:
        return Parser.load(*directories, **arguments)
    except HeadwiseError as error:
        return _UnavailableParser(error)


def split_chunks(sentences: Iterable[Sentence]) -> Iterator[list[Sentence]]:
    chunk = []
    word_count = 0
    for sentence in sentences:
        chunk.append(sentence)
        word_count += len(sentence)
        if word_count >= CHUNK_SIZE:
            yield chunk
            chunk = []
            word_count = 0
    if chunk:
        yield chunk
