"""The frozen layers in 8-bit integers on the CPU, run by CTranslate2."""

import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise.encoder.batches import split_by_subwords
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import Ids, fetch_tokenizer
from headwise.system.errors import HeadwiseError
from headwise.system.files import get_cache_directory, write_atomically
from headwise.system.logs import silence_transformers

try:
    import ctranslate2
except ImportError:
    raise HeadwiseError(
        "precision int8 needs CTranslate2: pip install ctranslate2. Or choose --precision fp32."
    ) from None

SUBWORDS_PER_THREAD = 256  # larger batches were measured to be slower


class Int8Engine:
    def __init__(self, pretrained: PretrainedCheckpoint, layers: int) -> None:
        self.encoder = ctranslate2.Encoder(
            pretrained.name,
            files=_load_converted_files(pretrained, layers),
            compute_type="int8",
            intra_threads=torch.get_num_threads(),
        )

    def __call__(self, sequences: list[Ids]) -> Tensor:
        """Return the concatenated states: (subwords, hidden_size)."""
        rows = []
        for batch in split_by_subwords(sequences, SUBWORDS_PER_THREAD * torch.get_num_threads()):
            output = self.encoder.forward_batch([list(ids) for ids in batch])
            padded = np.array(output.last_hidden_state)  # (bs, seqlen, width)
            rows += [padded[b, : len(ids)] for b, ids in enumerate(batch)]
        return torch.from_numpy(np.concatenate(rows))


def _load_converted_files(pretrained: PretrainedCheckpoint, layers: int) -> dict[str, bytes]:
    """Convert the weights once, and cache them in a zip file, whose checksums detect corruption."""
    archive_path = get_cache_directory() / "int8" / f"{pretrained.revision}-{layers}-layers.zip"
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(archive_path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}

    files = _convert_weights(pretrained, layers)
    with suppress(OSError, HeadwiseError):  # a failure to cache affects only speed
        archive_path.parent.mkdir(parents=True, exist_ok=True)
        with (
            write_atomically(archive_path) as temporary_path,
            zipfile.ZipFile(temporary_path, "w") as archive,
        ):
            for name, content in files.items():
                archive.writestr(name, content)
    return files


def _convert_weights(pretrained: PretrainedCheckpoint, layers: int) -> dict[str, bytes]:
    class Converter(ctranslate2.converters.TransformersConverter):
        def load_model(self, model_class: Any, *_: Any, **__: Any) -> Any:
            return pretrained.load_model(model_class, layers, torch.float32)

        def load_tokenizer(self, tokenizer_class: Any, *_: Any, **__: Any) -> Any:
            fetch_tokenizer(pretrained)
            return pretrained.load_component(tokenizer_class)

    with tempfile.TemporaryDirectory() as directory, silence_transformers():
        Converter(str(pretrained.directory)).convert(directory, quantization="int8", force=True)
        return {path.name: path.read_bytes() for path in Path(directory).iterdir()}
