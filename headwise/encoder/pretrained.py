"""The files of a pretrained model, in a directory or on the Hugging Face Hub."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from safetensors.torch import load_file
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from headwise.system.errors import HeadwiseError, summarize_error
from headwise.system.logs import silence_transformers
from headwise.system.rate_limits import retry_when_rate_limited

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",  # lists the shards of a large model
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
HUB_SNAPSHOT = re.compile(r"/models--[^/]+/snapshots/[0-9a-f]{40}$")
POSITION_OFFSET_FAMILIES = ("xlm-roberta", "roberta", "camembert", "mpnet", "longformer")
NON_MODEL_FILE = re.compile(r"\..*|(readme|licen[cs]e).*|.*\.md", re.IGNORECASE)
# Tensors that only some copies of an encoder have, such as the language modeling head.
NON_ENCODER_TENSOR = re.compile(r"pooler|head\.|cls\.|decoder|vocab_|predictions|_ids")
UNUSED_TENSOR = re.compile(r"pooler|^classifier")  # some classes add these on top of the encoder


class PretrainedCheckpoint:
    """All files come from one revision. A file that is on disk needs no network."""

    def __init__(self, name: str) -> None:
        """`name` is a directory, a Hub id, or id@revision."""
        self.name = name
        self.directory = Path(name).expanduser()
        self.is_on_hub = not self.directory.is_dir()
        if self.is_on_hub:
            self.name, _, revision = name.partition("@")
            self.directory = self._download_file("config.json", revision or None).parent
        # Identifies the model regardless of the working directory.
        self.absolute_name = self.name if self.is_on_hub else str(self.directory.absolute())

    @cached_property
    def revision(self) -> str:
        """The Hub commit, or a hash of the directory's files."""
        if HUB_SNAPSHOT.search(self.directory.absolute().as_posix()):
            return self.directory.name
        files = [path for path in self.directory.iterdir() if path.is_file()]
        return hash_files([path for path in files if not NON_MODEL_FILE.fullmatch(path.name)])

    @cached_property
    def checksum(self) -> str:
        """A hash of the encoder's weights, independent of file names and sharding."""
        weights = self.read_weights()
        tensors = [weights[name] for name in weights if not NON_ENCODER_TENSOR.search(name)]
        return xxh3_128_hexdigest("".join(sorted(set(map(hash_tensor, tensors)))).encode())

    @cached_property
    def config(self) -> dict[str, Any]:
        with self.translate_errors():
            return json.loads((self.directory / "config.json").read_bytes())

    @property
    def family(self) -> str:
        return self._get_setting("model_type")

    @property
    def layer_count(self) -> int:
        return self._get_setting("num_hidden_layers")

    @property
    def hidden_size(self) -> int:
        return self._get_setting("hidden_size")

    @property
    def first_position(self) -> int:
        """In RoBERTa and its derivatives, positions start after the padding id."""
        if self.family in POSITION_OFFSET_FAMILIES:
            return self._get_setting("pad_token_id") + 1
        return 0

    @property
    def max_subwords(self) -> int:
        """Rounded down to a multiple of 8, so that the windows' margins divide it."""
        return (self.config.get("max_position_embeddings", 512) - self.first_position) // 8 * 8

    def fetch_weights(self) -> list[Path]:
        """Return the weight files, and download those that are not on disk."""
        path = self.fetch_file(*WEIGHT_FILES)
        if path is None:
            raise HeadwiseError(f"the encoder {self.name!r} has no {WEIGHT_FILES[0]}.")
        if path.suffix != ".json":
            return [path]
        with self.translate_errors():
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        return [self.fetch_file(shard) or self.directory / shard for shard in shards]

    def fetch_file(self, *names: str) -> Path | None:
        """Return the first of `names` that is on disk, or else the first that the Hub has."""
        for name in names:
            if (self.directory / name).exists():
                return self.directory / name
        if self.is_on_hub:
            for name in names:
                try:
                    return self._download_file(name, self.revision)
                except _MissingFileError:
                    continue
        return None

    def read_weights(self) -> dict[str, Tensor]:
        """The files are memory-mapped, so a tensor takes no memory until it is used."""
        tensors: dict[str, Tensor] = {}
        for path in self.fetch_weights():
            with self.translate_errors():
                if path.suffix == ".safetensors":
                    tensors |= load_file(path)
                else:
                    tensors |= torch.load(path, map_location="cpu", weights_only=True)
        return tensors

    def load_component(self, auto_class: Any, **options: Any) -> Any:
        """Call `auto_class.from_pretrained`, without running code that ships with the model."""
        with self.translate_errors(), silence_transformers():
            return auto_class.from_pretrained(self.directory, trust_remote_code=False, **options)

    def load_model(self, auto_class: Any, layers: int, dtype: torch.dtype) -> Any:
        """Load the first `layers` layers as a transformers model."""
        self.fetch_weights()
        model, loading_info = self.load_component(
            auto_class,
            num_hidden_layers=layers,
            dtype=dtype,
            attn_implementation=None,  # otherwise config.json could name a kernel to download
            output_loading_info=True,
        )
        missing = loading_info["missing_keys"]
        self.validate_no_missing([name for name in missing if not UNUSED_TENSOR.search(name)])
        return model

    def validate_no_missing(self, missing_weights: list[str]) -> None:
        if missing_weights:
            raise HeadwiseError(
                f"the encoder {self.name!r} is missing {len(missing_weights)} weights, such as "
                f"{min(missing_weights)}, or has them under other names. They would be random. "
                "Call save_pretrained on the model itself, not on a wrapper."
            )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except HeadwiseError:
            raise
        except Exception as error:  # the HTTP library and its exceptions differ between versions
            message = f"cannot load the encoder {self.name!r}"
            reason = summarize_error(error)
            if self.is_on_hub:
                raise HeadwiseError(
                    f"{message} from the Hugging Face Hub ({reason}).\n"
                    "To work offline, pass a local model directory (--encoder path), "
                    "and a local UD directory (--treebank path) or the sample (--treebank sample)."
                ) from None
            raise HeadwiseError(f"{message} from its directory ({reason}).") from None

    def _get_setting(self, key: str) -> Any:
        if key in self.config:
            return self.config[key]
        from transformers import AutoConfig  # maps `key` to each family's own name for it

        with self.translate_errors():
            return getattr(self.load_component(AutoConfig), key)

    def _download_file(self, file_name: str, revision: str | None) -> Path:
        missing_error = _MissingFileError(f"the encoder {self.name!r} has no {file_name}.")
        with self.translate_errors():
            cached = hub.try_to_load_from_cache(self.name, file_name, revision=revision)
            if isinstance(cached, str):
                return Path(cached)
            if cached is not None:  # the cache records that the file does not exist
                raise missing_error
            if not hub.constants.HF_HUB_OFFLINE:
                # Without a network, this fails within seconds, whereas a download retries.
                url = hub.hf_hub_url(self.name, "config.json")
                timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
                retry_when_rate_limited(partial(hub.get_hf_file_metadata, url, timeout=timeout))
            try:
                return Path(hub.hf_hub_download(self.name, file_name, revision=revision))
            except hub.errors.EntryNotFoundError as error:
                response = getattr(error.__cause__, "response", None)  # a mirror sends a plain 404
                is_remote = isinstance(error, hub.errors.RemoteEntryNotFoundError)
                if not is_remote and getattr(response, "status_code", None) != 404:
                    raise
                raise missing_error from None


class _MissingFileError(HeadwiseError):
    pass


def hash_tensor(tensor: Tensor) -> str:
    raw_bytes = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
    return xxh3_128_hexdigest(raw_bytes.numpy().data)


def hash_files(paths: list[Path]) -> str:
    digest = hashlib.sha1()
    for path in sorted(paths):
        status = path.stat()
        digest.update(_hash_file(path.absolute(), status.st_size, status.st_ctime_ns))
    return digest.hexdigest()


@lru_cache(maxsize=100)
def _hash_file(path: Path, size: int, ctime: int) -> bytes:
    """`size` and `ctime` are part of the cache key, so that a modified file is hashed again."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").digest()
