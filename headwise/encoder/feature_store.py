"""The output of the frozen layers, which is constant for a sequence and so is computed once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from headwise.encoder.batches import split_by_subwords
from headwise.encoder.bert_engine import BertEngine, is_plain_bert
from headwise.encoder.cache import FeatureCache, Features
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import Ids
from headwise.encoder.transformers_engine import T5_FAMILIES, TransformersEngine, load_layers
from headwise.encoder.windows import make_windows
from headwise.system import distributed
from headwise.system.device import copy_to_device, halve_on_memory_error, scale_batch_limit
from headwise.system.precision import DTYPES
from headwise.system.progress import show_progress
from headwise.system.randomness import fork_rng

Engine = Callable[[list[Ids]], Tensor]  # returns the concatenated states of the sequences
SUBWORDS_PER_BATCH = 1024  # on a CPU
SUBWORDS_PER_FILE = 16 * SUBWORDS_PER_BATCH
CPU_MEMORY_BUDGET = 1e9  # bytes


class FeatureStore:
    """Looks features up in memory, then on disk, and computes the rest with the frozen layers."""

    def __init__(
        self, pretrained: PretrainedCheckpoint, layers: int, precision: str, has_tuned_layers: bool
    ) -> None:
        self.pretrained = pretrained
        self.layers = layers
        self.precision = precision
        # Tuned layers need T5's states from before its final norm, and those overflow fp16.
        self.skip_final_norm = has_tuned_layers and pretrained.family in T5_FAMILIES
        self.dtype = torch.float32 if self.skip_final_norm else torch.float16
        # The name and a sequence's ids determine its features.
        self.name = f"{pretrained.revision}-{layers}-{precision}"
        if self.skip_final_norm:
            self.name += "-raw"
        self.cache = FeatureCache(self.name)
        self.preloaded: Features = {}
        self.substitute: Tensor | None = None
        self.engines: dict[torch.device, Engine] = {}  # lazy: a warm cache needs none

    def __getstate__(self) -> dict[str, Any]:
        """Exclude from copies and pickles what can be recomputed."""
        return vars(self) | {"preloaded": {}, "engines": {}}

    def get_features(self, sequences: list[Ids], device: torch.device) -> Tensor:
        """Return the concatenated features: (subwords, hidden_size)."""
        if self.substitute is not None:
            return self.substitute
        with torch.autocast(device.type, enabled=False):  # the engine has its own precision
            missing = [ids for ids in sequences if ids not in self.preloaded]
            fetched = self._fetch_features(missing, device)
            parts = [fetched[ids] if ids in fetched else self.preloaded[ids] for ids in sequences]
            return torch.cat(parts)

    @contextmanager
    def substitute_features(self, buffer: Tensor) -> Iterator[None]:
        """In the block, `get_features` returns `buffer`. A CUDA graph needs a fixed address."""
        self.substitute = buffer
        try:
            yield
        finally:
            self.substitute = None

    def cache_features(
        self, sequences: list[Ids], device: torch.device, is_collective: bool = False
    ) -> None:
        """Write the missing features to disk, and free the memory of this store.

        With `is_collective`, all processes must call this, and they divide the work.
        """
        self.preloaded = {}  # so that cold and warm runs both read from disk
        if is_collective and distributed.get_world_size() > 1:
            chunks = self._split_missing(sequences)
            distributed.synchronize_processes()  # so that all processes have the same chunks
            self._write_chunks(distributed.shard_by_rank(chunks), device)
            distributed.synchronize_processes()
        self._write_chunks(self._split_missing(sequences), device)
        self.engines.clear()

    def preload_features(self, sequences: list[Ids], device: torch.device) -> None:
        """Keep the features of exactly these sequences on `device`, if they fit the budget."""
        memory_budget = CPU_MEMORY_BUDGET
        if device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(device)
            memory_budget = free_bytes / 4
        size = sum(map(len, sequences)) * self.pretrained.hidden_size * self.dtype.itemsize
        self.preloaded = {ids: self.preloaded[ids] for ids in sequences if ids in self.preloaded}
        if size <= memory_budget:
            missing = [ids for ids in sequences if ids not in self.preloaded]
            self.preloaded |= self._fetch_features(missing, device)

    def get_engine(self, device: torch.device) -> Engine:
        if device not in self.engines:
            with fork_rng():  # loading may draw random numbers
                self.engines[device] = self._load_engine(device)
        return self.engines[device]

    def _split_missing(self, sequences: list[Ids]) -> list[list[Ids]]:
        """Return one chunk per cache file.

        Rounding depends on the batch. Each chunk starts a new batch, so a resumed run repeats the
        batches of an uninterrupted one.
        """
        missing = sorted(self.cache.find_missing_keys(sequences), key=len)
        return list(split_by_subwords(missing, SUBWORDS_PER_FILE))

    def _write_chunks(self, chunks: list[list[Ids]], device: torch.device) -> None:
        for chunk in show_progress("encoding", chunks):
            if self.cache.is_writable:
                self.cache.write_features(self._compute_features(chunk, device))

    def _fetch_features(self, sequences: list[Ids], device: torch.device) -> Features:
        if not sequences:
            return {}
        features = self.cache.read_features(sequences)
        missing = [ids for ids in dict.fromkeys(sequences) if ids not in features]
        chunks = list(split_by_subwords(sorted(missing, key=len), SUBWORDS_PER_FILE))
        for chunk in show_progress("encoding", chunks) if len(chunks) > 1 else chunks:
            features |= self._compute_features(chunk, device)
        return {ids: copy_to_device(rows, device) for ids, rows in features.items()}

    def _compute_features(self, sequences: list[Ids], device: torch.device) -> Features:
        max_length = self.pretrained.max_subwords
        features: Features = {}
        short_sequences = [ids for ids in sequences if len(ids) <= max_length]

        def encode_batch(batch: list[Ids]) -> list[Tensor]:
            return list(self._run_engine(batch, device).split([len(ids) for ids in batch]))

        max_subwords = scale_batch_limit(SUBWORDS_PER_BATCH, device)
        for batch in split_by_subwords(short_sequences, max_subwords):
            features |= zip(batch, halve_on_memory_error(encode_batch, batch), strict=True)

        for ids in sequences:
            if len(ids) > max_length:
                parts = []
                for span, core in make_windows(len(ids), max_length, margin=max_length // 4):
                    window_ids = (ids[0], *ids[span][1:-1], ids[-1])  # with <s> and </s>
                    parts.append(self._run_engine([window_ids], device)[core])
                features[ids] = torch.cat(parts)
        return features

    @torch.no_grad()
    def _run_engine(self, batch: list[Ids], device: torch.device) -> Tensor:
        """Round to the cache's dtype, so that cold and warm runs agree."""
        return self.get_engine(device)(batch).to(device, self.dtype)

    def _load_engine(self, device: torch.device) -> Engine:
        if self.precision == "int8" and self.layers:
            from headwise.encoder.int8_engine import Int8Engine  # needs an optional dependency

            return Int8Engine(self.pretrained, self.layers)
        dtype = DTYPES[self.precision]
        if is_plain_bert(self.pretrained):
            return BertEngine(self.pretrained, self.layers, dtype, device)
        model = load_layers(self.pretrained, self.layers, dtype)
        return TransformersEngine(model, device, self.skip_final_norm)
