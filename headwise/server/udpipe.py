"""The options and formats of UDPipe's /process."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, groupby

from headwise.conllu import read_sentences
from headwise.data.text import Passage, split_lines, split_passages
from headwise.segmenter.stream import add_sentence_ids
from headwise.server.jobs import Job
from headwise.system.errors import HeadwiseError
from headwise.system.reading import StringFile
from headwise.trees.constraints import DEFAULT_KEEP
from headwise.trees.sentence import COLUMNS, Sentence

PARAMETERS = {"data", "model", "tokenizer", "tagger", "parser", "input", "output"}
SUPPORTED_VALUES = {
    "tokenizer": {"", "presegmented", "ranges", "normalized_spaces"},
    "tagger": {""},
    "parser": {""},
    "input": {"", "conllu", "horizontal", "vertical"},
    "output": {"", "conllu", "horizontal", "vertical", "plaintext", "plaintext=normalized_spaces"},
}


@dataclass
class ProcessRequest:
    parameters: Mapping[str, str]

    def __post_init__(self) -> None:
        for name in sorted(self.parameters.keys() - PARAMETERS):
            raise HeadwiseError(f"the parameter {name!r:.80} is not supported.")
        if "data" not in self.parameters:
            raise HeadwiseError("the parameter 'data' is required.")
        for name, supported in SUPPORTED_VALUES.items():
            options = (
                self.tokenizer_options if name == "tokenizer" else {self.parameters.get(name, "")}
            )
            for option in sorted(options - supported):
                raise HeadwiseError(f"the {name} option {option!r:.80} is not supported.")

    @property
    def tokenizer_options(self) -> set[str]:
        return set(self.parameters.get("tokenizer", "").split(";"))

    def create_job(self, language: str | None) -> Job:
        job = Job(language=language)
        file = StringFile(self.parameters["data"], "data")
        if "tokenizer" not in self.parameters:
            job.sentences = _read_input(file, self.parameters.get("input") or "conllu")
        else:
            split = split_lines if "presegmented" in self.tokenizer_options else split_passages
            items = split(file.read_chunks(), file.name)
            job.passages = [item for item in items if isinstance(item, Passage)]
        if "tagger" in self.parameters:
            job.keep = frozenset()
        elif "parser" in self.parameters:
            job.keep = frozenset(DEFAULT_KEEP)
        return job

    def format_result(self, inputs: list[Sentence], outputs: list[Sentence]) -> str:
        """A component that was not requested leaves its columns as they were in the input."""
        results = []
        for original, annotated in zip(inputs, outputs, strict=True):
            result = annotated if "parser" in self.parameters else original
            tag_source = annotated if "tagger" in self.parameters else original
            for task in DEFAULT_KEEP:
                setattr(result, COLUMNS[task], tag_source.get_column(task))
            if "ranges" in self.tokenizer_options:
                result.add_spans_to_misc()
            results.append(result)
        if results and "tokenizer" in self.parameters:
            results[0].comments.insert(0, "# newdoc")
        output_format = self.parameters.get("output") or "conllu"
        return "".join(_format_sentence(sentence, output_format) for sentence in results)


def _read_input(file: StringFile, input_format: str) -> list[Sentence]:
    if input_format == "conllu":
        return list(read_sentences(file))
    sentences = []
    if input_format == "horizontal":  # one sentence per line; a word's own space is U+00A0
        for line_number, line in file.read_lines():
            words = [word.replace("\xa0", " ") for word in re.findall(r"[^ \t\r\n]+", line)]
            if words:
                sentences.append(_make_sentence(words, file.format_location(line_number)))
    else:  # one word per line, and a blank line after each sentence
        for is_blank, group in groupby(file.read_lines(), key=lambda line: line[1].isspace()):
            if not is_blank:
                lines = list(group)
                words = [line.strip().partition("\t")[0] for _, line in lines]
                sentences.append(_make_sentence(words, file.format_location(lines[0][0])))
    return list(add_sentence_ids(sentences, count(1)))


def _make_sentence(words: list[str], source_location: str) -> Sentence:
    comments = [f"# text = {' '.join(words)}"]
    return Sentence(words, comments=comments, source_location=source_location)


def _format_sentence(sentence: Sentence, output_format: str) -> str:
    if output_format == "conllu":
        return f"{sentence}\n"
    if output_format == "horizontal":
        return " ".join(word.replace(" ", "\xa0") for word in sentence.words) + "\n"
    if output_format == "vertical":
        return "".join(f"{word}\n" for word in sentence.words) + "\n"
    return f"{sentence.text}\n"
