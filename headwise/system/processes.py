"""Map a function over a stream of tasks in worker processes, in order and in bounded memory."""

import gc
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager
from threading import Thread
from typing import Any, TypeVar

import torch

from headwise.system.errors import HeadwiseError

Task = TypeVar("Task")
Result = TypeVar("Result")

_worker_function: Callable  # set once in each worker, so that a task does not carry the model


def is_worker_process() -> bool:
    return multiprocessing.parent_process() is not None


def map_in_processes(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    process_count: int,
    start_method: str,
    lock: AbstractContextManager,
) -> Iterator[Result]:
    """Like `map`. The reentrant `lock` is held while forking, so that no other thread has it."""
    context = multiprocessing.get_context(start_method)
    executor = ProcessPoolExecutor(process_count, context, _initialize_worker, (function,))
    futures: deque[Future[Result]] = deque()
    workers: set[multiprocessing.process.BaseProcess] = set()
    try:
        for task in tasks:
            with lock:
                other_children = set(multiprocessing.active_children())
                futures.append(executor.submit(_run_task, task))
                workers |= set(multiprocessing.active_children()) - other_children
            if len(futures) > 2 * process_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    except BrokenProcessPool:
        raise HeadwiseError(
            f"one of {process_count} processes was killed, probably for lack of memory. "
            "Use fewer, as in --processes 1."
        ) from None
    finally:
        for worker in workers if futures else ():  # shutdown would wait for the running tasks
            worker.kill()
        executor.shutdown()


def _initialize_worker(function: Callable) -> None:
    global _worker_function
    _worker_function = function
    torch.set_num_threads(1)  # with more, a forked process can deadlock
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.freeze()  # a collection would copy the pages that are shared with the parent
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # exit without a traceback
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _run_task(task: Any) -> Any:
    return _worker_function(task)
