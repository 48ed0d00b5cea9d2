"""Data parallelism under torchrun. With a single process, every function is a no-op."""

import atexit
import os
import sys
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

T = TypeVar("T")


def is_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def join_process_group(device: torch.device, timeout: timedelta | None = None) -> None:
    """Initialize torch.distributed, and discard the output of all but the main process."""
    if is_torchrun() and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
        atexit.register(dist.destroy_process_group)
        if not is_main_process():
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115, PTH123


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main_process() -> bool:
    return get_rank() == 0


def shard_by_rank(items: list[T]) -> list[T]:
    """Return this process's shard, which may be empty."""
    return items[get_rank() :: get_world_size()]


def gather_objects(item: T) -> list[T]:
    """Block until every process has called this, and return their items in rank order."""
    items: list[Any] = [item] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(items, item)
    return items


def broadcast_from_main(item: T) -> T:
    return gather_objects(item)[0]


def synchronize_processes() -> None:
    gather_objects(None)


def broadcast_weights(module: nn.Module) -> None:
    if get_world_size() > 1:
        for tensor in module.state_dict().values():
            dist.broadcast(tensor, src=0)


def sum_gradients(module: nn.Module) -> None:
    """Unlike DistributedDataParallel, this allows a process any number of batches, even 0."""
    if get_world_size() == 1:
        return
    parameters = list(module.parameters())
    has_gradient = [p.grad is not None for p in parameters]
    process_counts = torch.tensor(has_gradient, dtype=torch.int64, device=parameters[0].device)
    dist.all_reduce(process_counts)  # per parameter, the number of processes with a gradient
    used = [p for p, count in zip(parameters, process_counts.tolist(), strict=True) if count]

    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in used]
    flattened = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flattened)
    sums = flattened.split([p.numel() for p in used])
    for parameter, gradient in zip(used, sums, strict=True):
        parameter.grad = gradient.view_as(parameter)
