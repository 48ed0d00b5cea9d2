"""The progress bar."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

from headwise.system import distributed
from headwise.system.processes import is_worker_process

T = TypeVar("T")
BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining"


def show_progress(label: str, items: Iterable[T], total: int | None = None) -> Iterable[T]:
    """Wrap `items` in a bar that appears after one second, on a terminal or in a notebook."""
    if is_worker_process() or not distributed.is_main_process():
        return items
    return tqdm(
        items,
        label,
        total,
        leave=False,
        disable=None,  # tqdm checks for a terminal
        delay=1,
        bar_format=BAR_FORMAT,
        smoothing=0.05,
    )
