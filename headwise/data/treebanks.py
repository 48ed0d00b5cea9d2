"""Resolve treebank names, and select the train and dev sentences."""

import logging
import os
import random
import re
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple, TypeVar

from headwise.config import Config
from headwise.conllu import read_trees
from headwise.data.hub import fetch_treebank
from headwise.system.errors import HeadwiseError
from headwise.trees.sentence import Sentence

logger = logging.getLogger(__name__)

T = TypeVar("T")
SAMPLE_DIRECTORY = Path(__file__).parent.parent / "sample"
UD_NAME = re.compile(r"([a-z]{2,3})_[a-z0-9]+")
UD_FILE_NAME = re.compile(rf"{UD_NAME.pattern}-ud-")
UNNAMED_LANGUAGE = "mis"  # ISO 639's code for a language without a code
MAX_LOGGED_SOURCES = 5
NO_TRAIN_MESSAGE = "has no train split: no file matches *train.conllu."
# A large split has parts, such as train-a, train-a-1, train-ca or train-wt0.
PART_SUFFIX = r"(-[a-z]{1,2}\d*(-\d+)?|-\d+)"


class Treebank(NamedTuple):
    train: list[Sentence]
    dev: list[Sentence]
    source: str  # a description of where the sentences came from
    dev_names: list[str]  # for each dev sentence, the name of its treebank


class _Splits(NamedTuple):
    train: list[Sentence]
    dev: list[Sentence]
    source: str


def load_treebank(config: Config) -> Treebank:
    """Load `config.treebank`. Several treebanks are concatenated."""
    with_text = "segmentation" in config.tasks
    names = ensure_list(config.treebank)
    parts = [_load_splits(name, with_text, config.limit_per_treebank) for name in names]
    train = [sentence for part in parts for sentence in part.train]
    dev_splits = [(name, part.dev) for name, part in zip(names, parts, strict=True)]
    source = " + ".join(part.source for part in parts)
    if not train:
        raise HeadwiseError(f"{' + '.join(names)} {NO_TRAIN_MESSAGE}")

    if config.dev_treebank:
        dev_splits = [(name, _load_dev_split(name)) for name in ensure_list(config.dev_treebank)]
        source += f", with dev from {' + '.join(_get_base_name(name) for name, _ in dev_splits)}"
    elif not any(part.dev for part in parts):
        train, held_out = _hold_out_dev(parts, names[0])
        dev_splits = [(names[0], held_out)]
    dev = [(_get_base_name(name), tree) for name, trees in dev_splits for tree in trees]

    if config.limit_train:
        train = shuffle_items(train)[: config.limit_train]
    if config.limit_dev:
        dev = shuffle_items(dev)[: config.limit_dev]
    summary = source if len(parts) <= MAX_LOGGED_SOURCES else f"{len(parts)} treebanks"
    logger.info(f"Data: {len(train):,} train and {len(dev):,} dev sentences from {summary}")
    _fill_missing_languages(train)
    dev_trees = [tree for _, tree in dev]
    return Treebank(_oversample_languages(train), dev_trees, source, [name for name, _ in dev])


def _fill_missing_languages(trees: list[Sentence]) -> None:
    """A file whose name has no language code is in the language of the others, if they agree."""
    languages = {tree.language for tree in trees if tree.language}
    default = languages.pop() if len(languages) == 1 else UNNAMED_LANGUAGE
    for tree in trees:
        tree.language = tree.language or default


def _oversample_languages(trees: list[Sentence]) -> list[Sentence]:
    """Repeat a language with 1/n of the median number of words about √n times."""
    word_counts: Counter[str | None] = Counter()
    for tree in trees:
        word_counts[tree.language] += len(tree)
    median_count = statistics.median(word_counts.values())
    repeats = {key: round((median_count / count) ** 0.5) for key, count in word_counts.items()}
    extra_passes = range(1, max(repeats.values()))
    return trees + [tree for i in extra_passes for tree in trees if repeats[tree.language] > i]


def _get_base_name(name: str) -> str:
    """Names are saved with the model, so they have no local path."""
    return os.fsencode(Path(name).absolute().name).decode(errors="replace")


def _read_file(path: Path, treebank_name: str) -> list[Sentence]:
    """Take the language from a UD name such as en_ewt: that of the file, or of its treebank."""
    match = UD_FILE_NAME.match(path.name) or UD_NAME.fullmatch(treebank_name)
    trees = read_trees(path)
    for tree in trees:
        tree.language = match[1] if match else None
    return trees


def ensure_list(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def _hold_out_dev(parts: list[_Splits], name: str) -> tuple[list[Sentence], list[Sentence]]:
    """Hold out a tenth of the first treebank. Duplicate sentences stay in the same split."""
    trees_by_words = defaultdict(list)
    for tree in parts[0].train:
        trees_by_words[tuple(tree.words)].append(tree)
    if len(trees_by_words) < 2:
        raise HeadwiseError(f"{name} has no dev split, and only one sentence to train on.")
    logger.info(f"{name} has no dev split, so a tenth of train is held out.")

    distinct = shuffle_items(list(trees_by_words))
    dev_size = max(1, len(distinct) // 10)
    dev = [tree for words in distinct[:dev_size] for tree in trees_by_words[words]]
    train = [tree for words in distinct[dev_size:] for tree in trees_by_words[words]]
    held_out = set(distinct[:dev_size])
    for part in parts[1:]:
        train += [tree for tree in part.train if tuple(tree.words) not in held_out]
    return train, dev


def _load_splits(name: str, with_text: bool, max_train_size: int | None) -> _Splits:
    path, source = _resolve_treebank(name, with_text)
    train = _read_file(path, name) if path.is_file() else _read_split(path, "train", name)
    dev = [] if path.is_file() else _read_split(path, "dev", name)
    if not train and not dev:
        raise HeadwiseError(f"{name} {NO_TRAIN_MESSAGE}")
    if max_train_size:
        train = shuffle_items(train)[:max_train_size]
    return _Splits(train, dev, source)


def _load_dev_split(name: str) -> list[Sentence]:
    path, _ = _resolve_treebank(name, with_text=False)
    dev = _read_file(path, name) if path.is_file() else _read_split(path, "dev", name)
    if not dev:
        raise HeadwiseError(f"dev_treebank {name} has no dev split: no file matches *dev.conllu.")
    return dev


def _resolve_treebank(name: str, with_text: bool) -> tuple[Path, str]:
    """Return the path and a description of `sample`, a directory, a file or a Hub config."""
    path = Path(name).expanduser()
    if name == "sample":
        warning = "model-labelled, for trying the program: its scores show nothing else"
        return SAMPLE_DIRECTORY, f"sample ({warning})"
    if path.is_dir() or path.is_file():
        return path, f"the {'directory' if path.is_dir() else 'file'} {_get_base_name(name)}"
    if UD_NAME.fullmatch(name):
        return fetch_treebank(name, with_text)
    raise HeadwiseError(
        f"treebank {name!r} is not a directory, a file, a UD name such as en_ewt, or sample."
    )


def _read_split(directory: Path, split: str, treebank_name: str) -> list[Sentence]:
    paths = _find_files(directory, split)
    if not paths:
        paths = _find_files(directory, split + PART_SUFFIX)
        if unrecognized := set(_find_files(directory, rf"{split}-.+")) - set(paths):
            raise HeadwiseError(
                f"cannot tell whether {min(unrecognized)} is a part of the {split} split. If it "
                f"is, give it a suffix such as -{split}-a.conllu; if not, move it."
            )
    base_names = {re.sub(f"{PART_SUFFIX}$", "", path.stem) + path.suffix for path in paths}
    if len(base_names) > 1:
        raise HeadwiseError(f"{directory} has several {split} files: {paths[0]} and {paths[-1]}.")
    return [tree for path in paths for tree in _read_file(path, treebank_name)]


def _find_files(directory: Path, stem_pattern: str) -> list[Path]:
    visible = sorted(directory.glob("[!.]*"))
    paths = [path for path in visible if re.search(rf"{stem_pattern}\.conll[ux]?$", path.name)]
    conllu_paths = [path for path in paths if path.suffix == ".conllu"]  # skips converted copies
    return conllu_paths or paths


def shuffle_items(items: list[T]) -> list[T]:
    """The order ignores `config.seed`, so that runs with the same limit get the same sentences."""
    return random.Random(0).sample(items, len(items))
