"""Read and write CoNLL-U files. `str(sentence)` formats one sentence."""

import pickle
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from sys import intern  # stores each distinct word, label and tag once
from tempfile import SpooledTemporaryFile

from headwise.system.errors import HeadwiseError
from headwise.system.files import open_output
from headwise.system.reading import Line, TextFile
from headwise.trees.constraints import find_range_error, find_tree_error
from headwise.trees.relations import UNKNOWN
from headwise.trees.sentence import (
    DEPREL,
    DEPS,
    FEATS,
    FORM,
    HEAD,
    ID,
    LEMMA,
    MAX_WORDS,
    MISC,
    UPOS,
    XPOS,
    Row,
    Sentence,
    validate_sentence_size,
)

STANDARD_COLUMNS = "ID FORM LEMMA UPOS XPOS FEATS HEAD DEPREL DEPS MISC"
MULTIWORD_ID = re.compile(r"\d{1,9}-\d{1,9}")
EMPTY_NODE_ID = re.compile(r"\d{1,9}\.\d{1,9}")
INVALID_HEAD = -1  # stands for a HEAD that is not a number
MAX_BLOCK_LENGTH = 5_000_000  # characters between two blank lines


def read_conllu(path: str | Path, check_trees: bool = True) -> list[Sentence]:
    """Return the sentences of the file at `path`.

    Heads may be unknown. With `check_trees`, the known ones must be part of a single-root tree.
    """
    file = TextFile(Path(path))
    sentences = []
    for lines in _read_blocks(file):
        sentence, line_numbers = _parse_block(file, lines)
        _validate_heads(sentence, file, line_numbers, check_trees)
        for k, head in enumerate(sentence.heads):
            if head is None:  # DEPREL labels an edge, so it is ignored too
                sentence.labels[k] = UNKNOWN
        if sentence.words:
            sentences.append(sentence)
    if any(sentence.has_column("feats") for sentence in sentences):
        for sentence in sentences:
            _mark_empty_features(sentence)
    return sentences


def read_trees(path: Path) -> list[Sentence]:
    """Return the sentences that can be trained on or scored: those with a known head."""
    sentences = [sentence for sentence in read_conllu(path) if sentence.has_heads()]
    if not sentences:
        raise HeadwiseError(f"{path} has no sentences with heads.")
    masked = [tree for tree in sentences if len(tree) > 1 and set(tree.words) == {UNKNOWN}]
    if len(masked) > len(sentences) / 2:
        raise HeadwiseError(
            f"{path} has its words masked as _. Some treebanks are distributed so, because their "
            "text has a separate license. The treebank's README explains how to restore the words."
        )
    return sentences


def read_sentences(file: TextFile) -> Iterator[Sentence]:
    """Stream the sentences, without validating their heads. A block of comments has no words."""
    sentences = (_parse_block(file, lines)[0] for lines in _read_blocks(file))
    has_features = False
    with SpooledTemporaryFile(MAX_BLOCK_LENGTH) as buffer:
        # The FEATS of a tagged sentence is ambiguous until the file has shown a feature, or ended.
        buffered_count = 0
        for sentence in sentences:
            has_features = sentence.has_column("feats")
            if buffered_count or has_features or sentence.has_column("upos"):
                pickle.dump(sentence, buffer)
                buffered_count += 1
            else:
                yield sentence
            if has_features:
                break

        buffer.seek(0)
        buffered = (pickle.load(buffer) for _ in range(buffered_count))
        for sentence in chain(buffered, sentences):
            if has_features:
                _mark_empty_features(sentence)
            yield sentence


def write_conllu(path: str | Path, sentences: Iterable[Sentence]) -> None:
    """Write `sentences` to `path` in UTF-8. On an error, an existing file is left unchanged."""
    with open_output(Path(path)) as file:
        file.writelines(f"{sentence}\n" for sentence in sentences)


def _mark_empty_features(sentence: Sentence) -> None:
    """In a file that has features, FEATS _ on a tagged word means "none" and not "unknown"."""
    for k, tag in enumerate(sentence.tags):
        if sentence.feats[k] is None and tag != UNKNOWN:
            sentence.feats[k] = "_"


def _read_blocks(file: TextFile) -> Iterator[list[Line]]:
    """Yield the groups of lines between blank lines."""
    lines: list[Line] = []
    block_length = 0
    for line_number, line in file.read_lines():
        if line.strip():
            lines.append((line_number, line.rstrip("\r\n")))
            block_length += len(line)
        elif lines:
            yield lines
            lines = []
            block_length = 0
        if block_length > MAX_BLOCK_LENGTH:
            _parse_block(file, lines)  # may raise a more specific error
            raise HeadwiseError(
                f"{file.format_location(lines[0][0])}: the sentence and its comments exceed the "
                f"limit of {MAX_BLOCK_LENGTH:,} characters without a blank line."
            )
    if lines:
        yield lines


def _parse_block(file: TextFile, lines: list[Line]) -> tuple[Sentence, list[int]]:
    """Return the sentence, and the line numbers of its words."""
    comments = []
    multiword_tokens = []
    empty_nodes = []
    rows: list[Row] = []
    line_numbers: list[int] = []
    for line_number, line in lines:
        if line.lstrip().startswith("#"):
            _validate_comment(line, file, line_number)
            comments.append(line)
            continue
        row = _split_columns(line)
        if len(row) == 10 and row[ID] == str(len(rows) + 1):
            rows.append(row)
            line_numbers.append(line_number)
        elif len(row) > 1 and MULTIWORD_ID.fullmatch(row[ID]):
            multiword_tokens.append(row + [UNKNOWN] * (10 - len(row)))
        elif len(row) > 1 and EMPTY_NODE_ID.fullmatch(row[ID]):
            empty_nodes.append(row + [UNKNOWN] * (10 - len(row)))
        else:
            reason = _describe_invalid_row(row, expected_id=len(rows) + 1)
            raise HeadwiseError(f"{file.format_location(line_number)}: {reason}")
        if len(rows) > MAX_WORDS:
            words = [row[FORM] for row in rows]
            validate_sentence_size(words, file.format_location(line_numbers[0]))

    def get_column(index: int) -> list[str]:
        return [intern(row[index]) for row in rows]

    sentence = Sentence(
        words=get_column(FORM),
        heads=[_parse_head(row[HEAD]) for row in rows],
        labels=get_column(DEPREL),
        tags=get_column(UPOS),
        lemmas=get_column(LEMMA),
        xpos=get_column(XPOS),
        feats=[None if feats == UNKNOWN else feats for feats in get_column(FEATS)],
        deps=get_column(DEPS),
        misc=get_column(MISC),
        comments=comments,
        multiword_tokens=multiword_tokens,
        empty_nodes=empty_nodes,
        source_location=file.format_location(line_numbers[0]) if rows else "",
    )
    return sentence, line_numbers


def _split_columns(line: str) -> Row:
    """Strip the spaces around each value. An empty value is unknown."""
    row = line.strip(" \t").split("\t")
    if " " in line or "" in row:
        return [value.strip(" ") or UNKNOWN for value in row]
    return row


def _describe_invalid_row(row: Row, expected_id: int) -> str:
    if len(row) == 10:
        return f"expected word {expected_id} or a blank line, found ID {row[ID]!r:.40}."
    reason = f"expected 10 columns separated by tabs, found {len(row)}."
    if len(row) == 1 and expected_id == 1:
        reason += " For text, headwise parse takes --raw, --lines or --text."
    return reason


def _validate_comment(comment: str, file: TextFile, line_number: int) -> None:
    name, _, columns = comment.partition("=")
    if name.strip("# \t") == "global.columns" and columns.split() != STANDARD_COLUMNS.split():
        raise HeadwiseError(
            f"{file.format_location(line_number)}: CoNLL-U Plus with custom columns is not "
            f"supported. Convert the file to the ten standard columns: {STANDARD_COLUMNS}."
        )


def _parse_head(head: str) -> int | None:
    if head == UNKNOWN:
        return None
    return int(head) if head.isdecimal() and len(head) < 10 else INVALID_HEAD


def _validate_heads(
    sentence: Sentence, file: TextFile, line_numbers: list[int], check_tree: bool
) -> None:
    error = find_tree_error(sentence.heads) if check_tree else find_range_error(sentence.heads)
    if error:
        index, reason = error
        raise HeadwiseError(f"{file.format_location(line_numbers[index])}: {reason}")
