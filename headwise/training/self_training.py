"""The directory of `headwise self-train`, which holds its data and one run per model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headwise.config import Config
from headwise.conllu import read_conllu, read_sentences, write_conllu
from headwise.data.treebanks import Treebank, load_treebank
from headwise.encoder.batches import tokenize_sentences
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.system import distributed
from headwise.system.errors import HeadwiseError
from headwise.system.files import open_output, translate_write_errors
from headwise.system.reading import TextFile
from headwise.training.directories import (
    create_run_directory,
    reopen_run_directory,
    write_settings,
)
from headwise.training.settings import get_explicit_settings, validate_group_settings
from headwise.trees.sentence import Sentence

FIRST_CONLLU_WORD = re.compile(r"1(\t.*){9}")
SENTENCES_FILE = "bare.conllu"
TEXT_FILE = "bare.txt"  # if the input is text, which the first teacher segments


@contextmanager
def open_self_training_directory(config: Config, unlabelled: str | Path | None) -> Iterator[Path]:
    """Yield a directory with gold/, and with SENTENCES_FILE or TEXT_FILE."""
    if distributed.is_torchrun():
        raise HeadwiseError("self-train does not support torchrun: it runs in one process.")
    if config.resume:
        with reopen_run_directory(config, "a self-training run") as directory:
            is_labelled = bool(list(directory.glob("model-labelled-*.conllu")))
            mutable_keys = [] if is_labelled else ["min_confidence"]
            saved_config = validate_group_settings(directory, config, mutable_keys)
            _validate_same_data(directory, config, saved_config, unlabelled)
            settings = get_explicit_settings(saved_config)
            write_settings(directory, settings | {"min_confidence": config.min_confidence})
            yield directory
        return

    gold = load_treebank(config)
    file_name, content = _read_unlabelled(Path(str(unlabelled)), gold, config)
    with create_run_directory(config.output_dir, config.run_name or "self-train") as directory:
        with translate_write_errors(directory):
            (directory / "gold").mkdir(exist_ok=True)
        write_conllu(directory / "gold/train.conllu", gold.train)
        write_conllu(directory / "gold/dev.conllu", gold.dev)
        with open_output(directory / file_name) as file:
            file.write(content)
        write_settings(directory, get_explicit_settings(config))
        yield directory


def read_gold(directory: Path) -> Treebank:
    train = read_conllu(directory / "gold/train.conllu")
    dev = read_conllu(directory / "gold/dev.conllu")
    return Treebank(train, dev, "gold", ["gold"] * len(dev))


def remove_gold_sentences(sentences: list[Sentence], gold: Treebank, path: Path) -> list[Sentence]:
    """Return the bare words of the sentences that are not in `gold`, so that dev stays unseen."""
    gold_keys = {key for tree in gold.train + gold.dev for key in _make_keys(tree)}
    new_sentences = [
        Sentence(sentence.words, source_location=sentence.source_location)
        for sentence in sentences
        if sentence.words and gold_keys.isdisjoint(_make_keys(sentence))
    ]
    if not new_sentences:
        raise HeadwiseError(f"{path} has no sentences that are not in the treebank.")
    return new_sentences


def _make_keys(sentence: Sentence) -> set[str]:
    """The keys ignore whitespace, so that they match across tokenizations."""
    return {"".join(text.split()) for text in (sentence.text, " ".join(sentence.words))}


def _read_unlabelled(path: Path, gold: Treebank, config: Config) -> tuple[str, str]:
    """Validate the input, and return the name and the content of the file that stores it."""
    file = TextFile(path)
    has_conllu_row = any(FIRST_CONLLU_WORD.match(line) for _, line in file.read_lines())
    is_conllu = path.suffix == ".conllu" or has_conllu_row
    if is_conllu:
        sentences = list(read_sentences(file))
    else:
        sentences = [
            Sentence(line.split(), source_location=file.format_location(line_number))
            for line_number, line in file.read_lines()
        ]
    sentences = remove_gold_sentences(sentences, gold, path)
    tokenizer = SubwordTokenizer(PretrainedCheckpoint(config.encoder))
    tokenize_sentences(sentences, tokenizer)  # rejects a sentence over the limit before training
    if is_conllu:
        return SENTENCES_FILE, "".join(f"{sentence}\n" for sentence in sentences)
    return TEXT_FILE, "".join(" ".join(sentence.words) + "\n" for sentence in sentences)


def _validate_same_data(
    directory: Path, config: Config, saved_config: Config, unlabelled: str | Path | None
) -> None:
    """A resumed run uses its own copy of the data, so reject other data that is passed to it."""
    gold = read_gold(directory)
    has_same_names = all(
        getattr(config, key) == getattr(saved_config, key) for key in ("treebank", "dev_treebank")
    )
    try:
        treebank = load_treebank(config)
    except HeadwiseError:
        if not has_same_names:
            raise
        treebank = gold  # the original has moved
    saved_trees = [str(tree) for tree in gold.train + gold.dev]
    is_unchanged = saved_trees == [str(tree) for tree in treebank.train + treebank.dev]
    if is_unchanged and unlabelled:
        file_name, content = _read_unlabelled(Path(unlabelled), gold, config)
        path = directory / file_name
        is_unchanged = path.exists() and path.read_bytes() == content.encode()
    if not is_unchanged:
        raise HeadwiseError(
            f"cannot resume {directory}: its treebank or its unlabelled sentences changed. "
            "To use other data, start a new run."
        )
