"""Resolve the `precision` setting to the dtype of each part of the model."""

from typing import NamedTuple

import torch

from headwise.system.errors import HeadwiseError

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.float32,  # applies to the embeddings only, which have no matmuls
}


class Precision(NamedTuple):
    name: str  # of the frozen layers: a key of DTYPES
    scorer_dtype: torch.dtype  # of the matmuls in the scorer and the column heads
    segmenter_dtype: torch.dtype


def resolve_precision(
    name: str, device: torch.device, batchsize: int | None = None, from_saved_model: bool = False
) -> Precision:
    """Apply every rule that chooses a dtype. `name` is a value of `config.precision`."""
    if name == "fp16" and device.type == "mps" and torch.__version__ < "2.13":
        raise HeadwiseError(
            "precision cannot be fp16 on mps before PyTorch 2.13, whose AdamW ignores overflows "
            "on that device. Upgrade PyTorch, or use fp32."
        )
    is_cpu = device.type == "cpu"
    native_name = "bf16" if _has_bf16(device) else "fp32"
    is_for_other_hardware = from_saved_model and is_cpu and name in ("bf16", "fp16")
    if name == "auto" or is_for_other_hardware:
        name = native_name

    # int8 applies to the frozen layers only.
    dtype = DTYPES[native_name if name == "int8" else name]
    # For a single sentence, casting the weights costs more than it saves. fp32 is never padded.
    scorer_dtype = torch.float32 if batchsize == 1 else dtype
    # The segmenter is trained without the loss scaler that fp16 needs.
    segmenter_dtype = torch.float32 if dtype == torch.float16 else dtype
    return Precision(name, scorer_dtype, segmenter_dtype)


def autocast(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Run the block's matmuls in `dtype`. The weights stay in fp32."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)  # Colab's T4 is (7, 5)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
