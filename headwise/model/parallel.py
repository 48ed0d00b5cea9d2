"""Decide whether an ensemble's tasks run in this process, or in one process per core."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

import torch

from headwise.encoder.encoder import Encoder
from headwise.model.ensemble import Ensemble
from headwise.system.processes import Result, Task, is_worker_process, map_in_processes
from headwise.trees.sentence import Sentence

SMALL_MODEL_TASK_COUNT = 3  # fewer do not repay starting the processes


def map_tasks(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    ensemble: Ensemble,
    encoders: list[Encoder],
    requested_count: int | None,
) -> Iterator[Result]:
    """Like `map`. `function` uses `ensemble` and `encoders`, and can be pickled."""
    stores = [encoder.feature_store for encoder in encoders if encoder.feature_store]
    # A forked process shares the loaded model. CUDA and CTranslate2 do not survive a fork.
    has_int8 = any(store.precision == "int8" for store in stores)
    can_fork = sys.platform == "linux" and ensemble.device.type == "cpu" and not has_int8
    process_count = requested_count or (torch.get_num_threads() if can_fork else 1)
    if process_count == 1 or is_worker_process():
        return map(function, tasks)

    # A worker has one thread. For encoder layers, threads are faster than a partly idle pool.
    is_small_model = {encoder.layers for encoder in encoders} == {0}
    default_task_count = SMALL_MODEL_TASK_COUNT if is_small_model else 2 * process_count
    min_task_count = 2 if requested_count else default_task_count
    tasks = iter(tasks)
    first_tasks = list(islice(tasks, min_task_count))
    if len(first_tasks) < min_task_count:
        return map(function, first_tasks)

    if can_fork:  # load the frozen layers and the compiled decoder once, and not in each worker
        with ensemble.lock:
            for store in stores:
                store.get_engine(ensemble.device)
            ensemble.predict_trees([Sentence(["."])])
    start_method = "fork" if can_fork else "spawn"
    tasks = chain(first_tasks, tasks)
    return map_in_processes(function, tasks, process_count, start_method, ensemble.lock)
