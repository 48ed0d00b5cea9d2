"""Check and briefly train many scorers, each in its own process."""

import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from headwise.architectures import build_model
from headwise.checks.diagnostics import CHECKS
from headwise.checks.discovery import resolve_scorer
from headwise.checks.full_check import ScorerReport, check_scorer
from headwise.config import Config
from headwise.data.treebanks import load_treebank
from headwise.encoder.encoder import Encoder
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.evaluation.curves import read_history
from headwise.model.parser_model import ParserModel
from headwise.system.device import resolve_device
from min_train import train

Row = dict[str, Any]
TRIAL_SETTINGS = {
    "limit_train": 200,
    "limit_dev": 400,
    "epochs": 2,
    "tasks": [],
    "more_encoders": [],
    "init_from": None,
    "resume": None,
}
REFERENCES = ("mlp", "biaffine")
MAX_WORKERS = 4  # each may load its own copy of the encoder
PRELOADED_MODULES = [__name__, "wandb", "matplotlib.figure", "torch._dynamo"]


def grade_submissions(
    names: list[str], config: Config, with_trial: bool, timeout: float
) -> Iterator[Row]:
    """Yield one row per name, in order. All rows have the same keys."""
    columns = ["file", "class", "result", "summary", *CHECKS, "weights", "symmetric", "messages"]
    grade = partial(_grade_in_subprocess, config=config, with_trial=with_trial, timeout=timeout)
    if with_trial:
        _cache_trial_features(config.copy_with(**TRIAL_SETTINGS))

    executor = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_WORKERS))
    try:
        trial_columns: Row = {}
        if with_trial:
            trial_columns["uas"] = None
            for name, row in zip(REFERENCES, executor.map(grade, REFERENCES), strict=True):
                trial_columns[f"{name}_uas"] = row.get("uas")
                print(f"For comparison, {name}: UAS {row.get('uas') or float('nan'):.2%}")
        for row in executor.map(grade, names):
            yield dict.fromkeys(columns, "") | trial_columns | row
    finally:
        executor.shutdown(cancel_futures=True)


def _cache_trial_features(config: Config) -> None:
    """Encode the trial's sentences once, for all scorers that use Encoder."""
    treebank = load_treebank(config)
    encoder = Encoder(config)
    device = resolve_device(config.cuda_device)
    parser = ParserModel(encoder, SubwordTokenizer(encoder.pretrained), device)
    parser.encode_corpus(parser.examples(treebank.train), parser.examples(treebank.dev))


def _grade_in_subprocess(name: str, config: Config, with_trial: bool, timeout: float) -> Row:
    """The worker sends its row in parts, so a crash or a timeout loses only the rest."""
    has_forkserver = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if has_forkserver else "spawn")
    context.set_forkserver_preload(PRELOADED_MODULES)
    receiver, sender = context.Pipe(duplex=False)
    row = {"file": name}
    with tempfile.TemporaryDirectory() as directory:
        trial_directory = Path(directory) if with_trial else None
        arguments = (name, config, trial_directory, dict(os.environ), sender)
        process = context.Process(target=_run_worker, args=arguments, daemon=True)
        process.start()
        sender.close()
        deadline = time.monotonic() + timeout
        try:
            while receiver.poll(max(0, deadline - time.monotonic())):
                update = receiver.recv()
                if update is None:
                    return row
                row |= update
            return row | {"result": "timeout", "summary": f"stopped after {timeout:g} s"}
        except EOFError:
            process.join()
            return row | {"result": "error", "summary": f"exited with status {process.exitcode}"}
        finally:
            process.kill()
            process.join()


def _run_worker(
    name: str,
    config: Config,
    trial_directory: Path | None,
    environment: dict[str, str],
    connection: Connection,
) -> None:
    os.environ.update(environment, WANDB_MODE="disabled")
    torch.set_num_threads(1)  # the workers run in parallel instead
    tqdm.set_lock(threading.RLock())  # its default lock is a semaphore, which a kill would leak
    for stream in (sys.stdout, sys.stderr):  # submissions may print
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    try:
        architecture, factory = resolve_scorer(name)
        connection.send({"class": architecture.rpartition(":")[2]})
        config = config.copy_with(architecture=architecture)
        report = check_scorer(factory, config)
        connection.send(_format_report(report))
        can_train = all(diagnostic.level != "fatal" for diagnostic in report.diagnostics)
        if trial_directory and can_train:
            config = config.copy_with(**TRIAL_SETTINGS, output_dir=trial_directory)
            history = read_history(train(config, config.treebank, build_model(config)))
            connection.send({"uas": round(history[-1]["uas"], 4)})
    except BaseException as error:  # including a submission's own sys.exit()
        connection.send({"result": "error", "summary": f"{type(error).__name__}: {error}"[:500]})
    connection.send(None)


def _format_report(report: ScorerReport) -> Row:
    row: Row = {}
    for diagnostic in report.diagnostics:
        if row.get(diagnostic.check) != "fault":
            row[diagnostic.check] = "fault" if diagnostic.is_failure else diagnostic.level
    failed_checks = [check for check in row if row[check] == "fault"]
    problems = [d for d in report.diagnostics if d.is_failure or d.level == "hint"]
    shapes = report.weight_shapes.items()
    return row | {
        "result": "fault" if failed_checks else "ok",
        "summary": ", ".join(failed_checks),
        "weights": "; ".join(f"{name} {shape}" for name, shape in shapes),
        "symmetric": {True: "yes", False: "no", None: ""}[report.is_symmetric],
        "messages": " ".join(f"{problem.check}: {problem.message}" for problem in problems),
    }
