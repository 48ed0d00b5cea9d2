"""The disk cache of the frozen layers' features. Each file holds a few hundred sequences."""

import logging
import os
import re
import time
import uuid
from array import array
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor
from xxhash import xxh3_64_intdigest

from headwise.encoder.tokenizer import Ids
from headwise.system.errors import HeadwiseError, WriteError
from headwise.system.files import get_cache_directory, write_atomically

logger = logging.getLogger(__name__)

# Eviction deletes only the files whose "directory/name" matches this.
EVICTABLE_PATH = re.compile(
    r"[0-9a-f]{40}-\d+-[\w-]+/\.?[0-9a-f]{32,40}(\.bin|\.tmp|\.safetensors)?"
)
Features = dict[Ids, Tensor]  # each (len(ids), hidden_size)


class CacheEntry(NamedTuple):
    path: Path
    start_row: int
    checksum: int


class FeatureCache:
    """Files are written atomically and are immutable, so runs share the cache without a lock."""

    def __init__(self, name: str) -> None:
        self.directory = get_cache_directory() / "features" / name
        self.max_bytes = _read_size_limit()
        self.opened_at = time.time() - 1  # file timestamps are coarse
        self.is_writable = True
        self.index: dict[bytes, CacheEntry] | None = None

    def find_missing_keys(self, sequences: Iterable[Ids]) -> list[Ids]:
        """Return the sequences that are not cached, and mark the others' files as recently used."""
        self.index = self._build_index()  # another run may have added files
        entries = {ids: self.index.get(_encode_key(ids)) for ids in sequences}
        for path in {entry.path for entry in entries.values() if entry}:
            with suppress(OSError):
                os.utime(path)
        return [ids for ids, entry in entries.items() if entry is None]

    def read_features(self, sequences: Iterable[Ids]) -> Features:
        """Omit the sequences that are missing or corrupt."""
        if self.index is None:
            self.index = self._build_index()
        entries_by_path: dict[Path, dict[Ids, CacheEntry]] = defaultdict(dict)
        for ids in sequences:
            if entry := self.index.get(_encode_key(ids)):
                entries_by_path[entry.path][ids] = entry

        features: Features = {}
        for path, entries in entries_by_path.items():
            try:
                features |= _read_entries(path, entries)
            except (OSError, SafetensorError, ValueError):
                with suppress(OSError):
                    path.unlink()  # so that the next run writes these sequences again
        return features

    def write_features(self, features: Features) -> None:
        """Add one file. If that fails, log a warning and become read-only."""
        lengths = np.array([len(ids) for ids in features], np.int32)
        states = torch.cat(list(features.values())).cpu().numpy()
        checksums = list(map(_compute_checksum, features, np.split(states, lengths.cumsum()[:-1])))
        content = save(
            {
                "ids": np.array([i for ids in features for i in ids], np.int32),
                "lengths": lengths,
                "checksums": np.array(checksums, np.uint64),
                "features": states,
            }
        )
        self.index = None
        path = self.directory / f"{uuid.uuid4().hex}.safetensors"
        try:
            self._evict_files(required_bytes=len(content))
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
        except (OSError, WriteError) as error:
            logger.warning(
                "Cannot write the feature cache, so runs will be slow. To use another directory, "
                f"set HEADWISE_CACHE. {error}"
            )
            self.is_writable = False

    def _build_index(self) -> dict[bytes, CacheEntry]:
        index = {}
        for path in sorted(self.directory.glob("*.safetensors")):
            # A corrupt file is never marked as used, so it is evicted first.
            with suppress(OSError, SafetensorError, ValueError), safe_open(path, "np") as file:
                ids = file.get_tensor("ids")
                lengths = file.get_tensor("lengths").tolist()
                checksums = file.get_tensor("checksums").tolist()
                start = 0
                for length, checksum in zip(lengths, checksums, strict=True):
                    index[ids[start : start + length].tobytes()] = CacheEntry(path, start, checksum)
                    start += length
        return index

    def _evict_files(self, required_bytes: int) -> None:
        """Delete the least recently used files until `required_bytes` are free."""
        self.directory.mkdir(parents=True, exist_ok=True)
        stats = {}
        for path in self.directory.parent.glob("*/*"):
            if EVICTABLE_PATH.fullmatch(f"{path.parent.name}/{path.name}"):
                with suppress(OSError):
                    stats[path] = path.stat()
        free_bytes = self.max_bytes - sum(status.st_size for status in stats.values())
        for path in sorted(stats, key=lambda path: stats[path].st_mtime):
            is_in_use = stats[path].st_mtime > self.opened_at
            if free_bytes >= required_bytes or is_in_use:
                break
            with suppress(OSError):
                path.unlink()
                free_bytes += stats[path].st_size
        if free_bytes < required_bytes:
            raise WriteError(
                f"The feature cache {self.directory.parent} exceeds "
                f"HEADWISE_CACHE_GB={self.max_bytes / 1e9:g}."
            )


def _read_entries(path: Path, entries: dict[Ids, CacheEntry]) -> Features:
    with safe_open(path, "pt") as file:
        mapped = file.get_tensor("features").numpy()  # memory-mapped: only sliced rows are read
        slices = [mapped[entry.start_row :][: len(ids)] for ids, entry in entries.items()]
        copied = torch.from_numpy(np.concatenate(slices))  # much faster than one copy per slice
    features = dict(zip(entries, copied.split([len(rows) for rows in slices]), strict=True))
    for ids, entry in entries.items():
        if _compute_checksum(ids, features[ids].numpy()) != entry.checksum:
            raise ValueError(f"checksum mismatch in {path}")
    return features


def _encode_key(ids: Ids) -> bytes:
    """The bytes take a tenth of the memory of the tuple."""
    return array("i", ids).tobytes()


def _compute_checksum(ids: Ids, rows: np.ndarray) -> int:
    return xxh3_64_intdigest(rows.data, seed=xxh3_64_intdigest(_encode_key(ids)))


def _read_size_limit() -> float:
    """Return HEADWISE_CACHE_GB in bytes."""
    gigabytes = os.environ.get("HEADWISE_CACHE_GB") or "20"
    if not re.fullmatch(r"\d*\.?\d+", gigabytes):
        raise HeadwiseError(f"HEADWISE_CACHE_GB must be a number, not {gigabytes!r}.")
    return float(gigabytes) * 1e9
