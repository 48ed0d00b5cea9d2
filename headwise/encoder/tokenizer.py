"""Split words into the subwords of a pretrained model."""

from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.system.errors import HeadwiseError

Ids = tuple[int, ...]  # the subword ids of one sentence, from <s> to </s>
VOCABULARY_FILES = (
    "tokenizer.json",
    "spm.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.txt",
    "vocab.json",
)
SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
)
PROBE_TEXT = "She saw 12 comets, didn't she? Ещё 三 Unbelievably"


class SpecialIds(NamedTuple):
    start: int  # <s>, which represents the root
    end: int
    padding: int
    unknown: int
    all_ids: frozenset[int]


class SubwordTokenizer:
    def __init__(self, pretrained: PretrainedCheckpoint, space_before_words: bool = True) -> None:
        """ModernBERT's tokenizer needs `space_before_words`. The others ignore the space."""
        self.pretrained = pretrained
        self.space_before_words = space_before_words
        self.backend, self.special_ids = _load_backend(
            pretrained.absolute_name, pretrained.revision, pretrained.is_on_hub
        )

    def encode_words(self, words: list[str]) -> list[list[int]]:
        """Return each word's ids, as in running text. A word with none gets the unknown id."""
        inputs = [" " + word for word in words] if self.space_before_words else words
        encodings = self.backend.encode_batch_fast(inputs, add_special_tokens=False)
        unknown_id = self.special_ids.unknown
        return [self._replace_special_ids(encoding.ids) or [unknown_id] for encoding in encodings]

    def encode_texts(self, texts: list[str]) -> list[tuple[Ids, list[int]]]:
        """Return each text's ids, and the end offset of each subword except <s> and </s>."""
        inputs = [" " + text for text in texts]
        results = []
        for encoding in self.backend.encode_batch(inputs, add_special_tokens=False):
            inner_ids = self._replace_special_ids(encoding.ids)
            ids = (self.special_ids.start, *inner_ids, self.special_ids.end)
            results.append((ids, [end - 1 for _, end in encoding.offsets]))
        return results

    def encode_probe(self) -> list[list[int]]:
        """Return the ids of PROBE_TEXT, a cheap fingerprint of the tokenizer."""
        return self.encode_words(PROBE_TEXT.split())

    def _replace_special_ids(self, ids: list[int]) -> list[int]:
        """Text that spells a special token, such as <pad>, must not act as one."""
        special_ids = self.special_ids
        if special_ids.all_ids.isdisjoint(ids):
            return ids
        return [special_ids.unknown if i in special_ids.all_ids else i for i in ids]


def fetch_tokenizer(pretrained: PretrainedCheckpoint) -> Path | None:
    """Return the vocabulary file, and download the tokenizer's files that are not on disk."""
    # Other programs leave partial snapshots, and without its settings a tokenizer may lowercase.
    if not _is_self_contained(pretrained):
        for name in SETTINGS_FILES:
            pretrained.fetch_file(name)
    return pretrained.fetch_file(*VOCABULARY_FILES)


def _is_self_contained(pretrained: PretrainedCheckpoint) -> bool:
    """Whether the files on disk determine the tokenizer, so that no network is needed."""
    has_vocabulary = any((pretrained.directory / name).exists() for name in VOCABULARY_FILES)
    has_settings = (pretrained.directory / "tokenizer_config.json").exists()
    return has_vocabulary and (has_settings or pretrained.family == "xlm-roberta")


@lru_cache(maxsize=2)  # loading takes over a second, and one process may train many runs
def _load_backend(name: str, revision: str, is_on_hub: bool) -> tuple[Tokenizer, SpecialIds]:
    pretrained = PretrainedCheckpoint(f"{name}@{revision}" if is_on_hub else name)
    unsupported = HeadwiseError(f"the encoder {name!r} needs a tokenizer like BERT's or T5's.")
    path = fetch_tokenizer(pretrained)
    if path is None:
        raise unsupported
    if pretrained.family == "xlm-roberta" and path.name == "tokenizer.json":
        backend, special_ids = _load_xlmr(pretrained)
    else:
        backend, special_ids = _load_with_transformers(pretrained)
    if None in special_ids:
        raise unsupported
    backend.no_truncation()
    backend.no_padding()
    return backend, special_ids


def _load_xlmr(pretrained: PretrainedCheckpoint) -> tuple[Tokenizer, SpecialIds]:
    """XLM-R's tokenizer.json is self-contained, and transformers takes four times as long."""
    with pretrained.translate_errors():
        backend: Any = Tokenizer.from_file(str(pretrained.directory / "tokenizer.json"))
    added_tokens = backend.get_added_tokens_decoder()
    special_ids = SpecialIds(
        start=backend.token_to_id("<s>"),
        end=backend.token_to_id("</s>"),
        padding=backend.token_to_id("<pad>"),
        unknown=backend.token_to_id("<unk>"),
        all_ids=frozenset(i for i, token in added_tokens.items() if token.special),
    )
    return backend, special_ids


def _load_with_transformers(pretrained: PretrainedCheckpoint) -> tuple[Tokenizer, SpecialIds]:
    from transformers import AutoTokenizer

    wrapper = pretrained.load_component(AutoTokenizer, add_prefix_space=True)
    start = wrapper.cls_token_id
    end = wrapper.sep_token_id
    if start is None:  # T5 has only an end token, which then represents the root too
        start = wrapper.eos_token_id
        end = wrapper.eos_token_id
    all_ids = frozenset(wrapper.all_special_ids)
    special_ids = SpecialIds(start, end, wrapper.pad_token_id, wrapper.unk_token_id, all_ids)
    with pretrained.translate_errors():
        backend = wrapper.backend_tokenizer
        path = pretrained.directory / "tokenizer.json"
        if path.exists() and not (pretrained.directory / "tokenizer_config.json").exists():
            # transformers has replaced the normalizer by its default, which may lowercase.
            backend.normalizer = Tokenizer.from_file(str(path)).normalizer
        return backend, special_ids
