"""Resolve `cuda_device` to a torch.device, and handle what differs between devices."""

import logging
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from headwise.system import distributed
from headwise.system.errors import HeadwiseError, OutOfMemoryError

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
GPU_BATCH_FACTOR = 16
CU126_ADVICE = (  # 2.14 is the last release with such a build
    'Install the build for CUDA 12.6: pip install --force-reinstall "torch==2.14.*" '
    "--index-url https://download.pytorch.org/whl/cu126"
)


def initialize_device(cuda_device: str) -> torch.device:
    """Resolve and log the training device. Under torchrun, also join the process group."""
    device = resolve_device(cuda_device)
    distributed.join_process_group(device)
    logger.info(f"Device: {describe_device(device, cuda_device)}")
    return device


def resolve_device(cuda_device: str) -> torch.device:
    """Under torchrun, each process adds its local rank to the GPU index."""
    cpu = torch.device("cpu")
    if cuda_device == "cpu":
        return cpu
    if not torch.cuda.is_available():
        if distributed.is_torchrun():
            return cpu
        return torch.accelerator.current_accelerator(check_available=True) or cpu  # Apple's mps

    index = int(cuda_device)
    if distributed.is_torchrun():
        index += int(os.environ["LOCAL_RANK"])
    gpu_names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    if index >= len(gpu_names):
        available = ", ".join(f"{i} ({name})" for i, name in enumerate(gpu_names))
        raise HeadwiseError(
            f"cuda_device={cuda_device} selects GPU {index}, but the available GPUs are: "
            f"{available}."
        )
    device = torch.device("cuda", index)
    if _is_unsupported_gpu(device):
        raise HeadwiseError(
            f"PyTorch {torch.__version__} has no kernels for the {gpu_names[index]}. "
            f"Pass --cuda_device cpu, or use another build. {CU126_ADVICE}"
        )
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans for about a second per new shape
    return device


def describe_device(device: torch.device, cuda_device: str) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device.index)})"
    if cuda_device == "cpu":
        return f"{device} (as configured)"
    gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if gpus_hidden or not shutil.which("nvidia-smi"):
        return f"{device} (CUDA is not available)"
    if torch.version.cuda:
        reason = f"is built for CUDA {torch.version.cuda}, and detects no GPU"
    else:
        reason = "is built without CUDA"
    return f"{device} (there is an NVIDIA driver, but this PyTorch {reason}). {CU126_ADVICE}"


def round_shape(size: int, dtype: torch.dtype, device: torch.device) -> int:
    """Round `size` up, because oneDNN and cuDNN build a 16-bit kernel for each shape.

    On a CPU the results are the multiples of 4 up to 32, of 8 up to 64, and so on.
    On a GPU, where padding is cheap, the steps are twice as large.
    """
    if dtype == torch.float32:
        return size
    step = 2 ** max(2, size.bit_length() - 3)
    if device.type != "cpu":
        step *= 2
    return step * math.ceil(size / step)


def scale_batch_limit(cpu_limit: int, device: torch.device) -> int:
    """A batch that suits a CPU leaves a GPU idle."""
    return cpu_limit if device.type == "cpu" else GPU_BATCH_FACTOR * cpu_limit


def halve_on_memory_error(
    process_batch: Callable[[list[Item]], list[Result]], batch: list[Item]
) -> list[Result]:
    """Return `process_batch(batch)`. If the GPU runs out of memory, process its two halves."""
    try:
        return process_batch(batch)
    except RuntimeError as error:
        if len(batch) == 1 or not _is_memory_error(error):
            raise
    # Outside the handler, because its traceback holds the failed attempt's tensors.
    middle = len(batch) // 2
    first_results = halve_on_memory_error(process_batch, batch[:middle])
    return first_results + halve_on_memory_error(process_batch, batch[middle:])


def limit_kernel_cache(capacity: int) -> None:
    """A cached kernel takes 0.5 MB. PyTorch reads the capacity once, at its first kernel."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(capacity))


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU is asynchronous."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def translate_memory_errors(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _is_memory_error(error):
            raise
        raise OutOfMemoryError(
            f"the GPU is out of memory. {advice} If the GPU is shared, choose another cuda_device."
        ) from None


def _is_memory_error(error: RuntimeError) -> bool:
    is_mps_error = "MPS backend out of memory" in str(error)  # MPS has no exception class
    return is_mps_error or isinstance(error, torch.OutOfMemoryError)


def _is_unsupported_gpu(device: torch.device) -> bool:
    names = [name for name in torch.cuda.get_arch_list() if name.startswith("sm_")]  # e.g. sm_90a
    capabilities = [int(name.removeprefix("sm_").rstrip("af")) for name in names]
    if not capabilities:
        return False
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor < min(capabilities)
