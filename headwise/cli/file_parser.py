"""Stream input files through a parser to one output, as the flags of `headwise parse` say."""

import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from functools import cached_property
from itertools import chain, count, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING

from headwise.cli.loading import load_parser
from headwise.conllu import read_sentences
from headwise.data.text import Passage, split_lines, split_passages
from headwise.integrations.tables import TABLE_COLUMNS, iterate_rows
from headwise.segmenter.rules import RuleSegmenter, split_at_spaces
from headwise.segmenter.stream import BoundaryFinder, add_sentence_ids
from headwise.system.files import open_output
from headwise.system.reading import Line, Pause, TextFile, detect_pauses
from headwise.system.tables import is_table_path, write_table
from headwise.trees.constraints import ValueCounts, parse_keep
from headwise.trees.sentence import Sentence

if TYPE_CHECKING:
    from headwise import Parser

Burst = Iterator[Sentence]  # the sentences between two pauses of the input; a file has no pauses


class FileParser:
    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.keep = parse_keep(args.keep)
        self.input_suffix = ".txt" if args.is_text else ".conllu"
        self.rules: BoundaryFinder | None = None  # without them, the run's segmenter is used
        if args.text:
            self.rules = RuleSegmenter(args.text).find_boundaries
        elif not args.raw:
            self.rules = split_at_spaces

    @cached_property
    def parser(self) -> "Parser":
        """Loaded on first use, so that invalid input or output is rejected before."""
        args = self.args
        parser = load_parser(args, args.run, *args.ensemble, processes=args.processes)
        parser.validate_language(args.language)
        if args.raw:
            parser.load_segmenter()  # reject a run without one before waiting for input
        return parser

    def parse_files(self, paths: list[Path | None], output_path: Path | None) -> ValueCounts:
        """None is standard input or output. What a scorer prints goes to standard error."""
        counts = ValueCounts()
        if output_path and is_table_path(output_path):
            bursts = self._parse_bursts(paths, counts, mark_documents=False)
            with redirect_stdout(sys.stderr):
                write_table(output_path, TABLE_COLUMNS, iterate_rows(chain.from_iterable(bursts)))
            return counts

        mark_documents = self.args.raw or len(paths) > 1
        with open_output(output_path) as file, redirect_stdout(sys.stderr):
            for burst in self._parse_bursts(paths, counts, mark_documents):
                file.writelines(f"{sentence}\n" for sentence in burst)
                file.flush()
        return counts

    def _parse_bursts(
        self, paths: list[Path | None], counts: ValueCounts, mark_documents: bool
    ) -> Iterator[Burst]:
        if self.args.is_text:
            passages = _read_ahead(self._read_passages(paths), paths)
            bursts = self._parse_passages(passages, mark_documents)
        else:
            files = (read_sentences(TextFile(path)) for path in paths)
            sentences = _read_ahead(chain.from_iterable(files), paths)
            language = self.args.language
            bursts = iter([self.parser.stream_sentences(sentences, self.keep, language, counts)])
        for burst in bursts:
            yield map(self._add_misc, burst)

    def _read_passages(self, paths: list[Path | None]) -> Iterator[Passage | Pause]:
        args = self.args
        for path in paths:
            file = TextFile(path)
            file_lines = file.read_whole_lines() if args.lines or args.text else file.read_chunks()
            lines: Iterable[Line | Pause] = file_lines
            if file.is_stream() and not args.text:
                lines = detect_pauses(file_lines, file.is_terminal())
            split = split_lines if args.lines else split_passages
            yield from split(lines, file.name)

    def _parse_passages(
        self, items: Iterable[Passage | Pause], mark_documents: bool
    ) -> Iterator[Burst]:
        """Sentence ids and documents continue across the bursts."""
        parser = self.parser
        ids = count(1)
        document_name = None

        def parse_burst(passages: Iterable) -> Burst:
            nonlocal document_name
            results = parser.stream_passages(passages, self.args.language, self.rules, True)
            for passage, sentences in results:
                if sentences and mark_documents and passage.name != document_name:
                    document_name = passage.name
                    document_id = re.sub(r"\s", "_", passage.name)
                    sentences[0].comments.insert(0, f"# newdoc id = {document_id}")
                yield from sentences

        for is_pause, passages in groupby(items, key=lambda item: isinstance(item, Pause)):
            if not is_pause:
                yield add_sentence_ids(parse_burst(passages), ids)

    def _add_misc(self, sentence: Sentence) -> Sentence:
        if self.args.confidence and sentence.words:
            sentence.add_confidence_to_misc()
        if self.args.offsets:
            sentence.add_spans_to_misc()
        return sentence


def _read_ahead(items: Iterator, paths: list[Path | None]) -> Iterator:
    """Read a few items, so that invalid input is rejected before the model is loaded."""
    file = TextFile(paths[0])
    if file.is_terminal():
        return items
    return chain(list(islice(items, 1 if file.is_stream() else 100)), items)
