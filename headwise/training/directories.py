"""Create, reopen and lock the directory of a run, of an ensemble or of self-training."""

import json
import logging
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Literal

import yaml
from filelock import FileLock, Timeout

from headwise.config import Config
from headwise.data.treebanks import ensure_list
from headwise.evaluation.curves import History, draw_curves
from headwise.serialization.members import count_members
from headwise.system import distributed
from headwise.system.errors import (
    HeadwiseError,
    OutOfMemoryError,
    RunFailed,
    RunInterrupted,
    WriteError,
    format_command,
)
from headwise.system.files import (
    TEMPORARY_GLOB,
    open_output,
    remove_temporary_files,
    translate_write_errors,
    write_atomically,
)
from headwise.training.settings import Settings, get_run_name

logger = logging.getLogger(__name__)

RunType = Literal["a single run", "an ensemble", "a self-training run"]
LOCK_FILE = ".lock"


@contextmanager
def create_run_directory(output_dir: Path | None, label: str) -> Iterator[Path]:
    """Yield `output_dir`, which must be unused, or else a new directory in runs/."""
    with ExitStack() as stack:
        directory = Path()
        if distributed.is_main_process():
            directory = output_dir.expanduser() if output_dir else _make_unique_directory(label)
            _validate_unused(directory)
            with translate_write_errors(directory):
                directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_directory(directory))
            _validate_unused(directory)  # another run may have used it before the lock
        directory = distributed.broadcast_from_main(directory)
        with _mark_errors_resumable(directory):
            yield directory


@contextmanager
def reopen_run_directory(config: Config, run_type: RunType) -> Iterator[Path]:
    """Yield `config.resume`, which must hold a run of `run_type`."""
    assert config.resume
    directory = config.resume.expanduser()
    if config.output_dir and config.output_dir.expanduser().resolve() != directory.resolve():
        flags = format_command("--resume", config.output_dir)
        raise HeadwiseError(
            f"a resumed run stays in its directory, so output_dir cannot be {config.output_dir}. "
            f"Copy {directory} there first, and then pass: {flags}"
        )
    _validate_run_type(directory, run_type)
    with ExitStack() as stack:
        if distributed.is_main_process():
            stack.enter_context(lock_directory(directory))
            remove_temporary_files(directory)
        distributed.synchronize_processes()  # the main process may still be writing a checkpoint
        with _mark_errors_resumable(directory):
            yield directory


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """The operating system releases the lock when the process exits, even if it is killed."""
    lock = FileLock(directory / LOCK_FILE, timeout=0, fallback_to_soft=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except Timeout:
            raise HeadwiseError(f"{directory} is being trained by another process.") from None
        except (NotImplementedError, OSError):  # some network file systems have no locks
            pass
        yield


def write_settings(directory: Path, settings: Settings) -> None:
    with open_output(directory / "config.yml") as file:
        yaml.safe_dump(settings, file, sort_keys=False)


def write_history(directory: Path, history: History, settings: Settings) -> None:
    """A failure is not fatal: the checkpoint has the history too, and viewers can lock files."""
    with _log_write_errors(), open_output(directory / "metrics.jsonl") as file:
        file.writelines(json.dumps(row) + "\n" for row in history)
    if not history:
        return
    name = get_run_name(settings)
    treebanks = " + ".join(Path(treebank).name for treebank in ensure_list(settings["treebank"]))
    with _log_write_errors(), write_atomically(directory / "curves.png") as temporary_path:
        draw_curves({name: history}, f"{name} on {treebanks}", temporary_path)


def _make_unique_directory(label: str) -> Path:
    name = re.sub(r"\W+", "-", label) + time.strftime("-%Y%m%d-%H%M%S")
    suffixes = (f"-{number}" if number > 1 else "" for number in count(1))
    while True:
        directory = Path("runs", name + next(suffixes))
        with translate_write_errors(directory.parent):
            directory.parent.mkdir(exist_ok=True)
        with translate_write_errors(directory), suppress(FileExistsError):
            directory.mkdir()
            return directory


def _validate_unused(directory: Path) -> None:
    """Allow what a run leaves if it stops before it has written config.yml."""
    for path in directory.glob("*"):
        is_empty_directory = path.is_dir() and not any(path.iterdir())
        if is_empty_directory or path.name == LOCK_FILE or path.match(TEMPORARY_GLOB):
            continue
        message = f"output_dir {directory} is not empty. Name a new directory, or none."
        if (directory / "config.yml").exists():
            message += f" To resume that run: {format_command('--resume', directory)}"
        raise HeadwiseError(message)


def _validate_run_type(directory: Path, expected_type: RunType) -> None:
    if not (directory / "config.yml").is_file():
        raise HeadwiseError(f"cannot resume {directory}: it has no config.yml.")
    if (directory / "gold").is_dir():
        run_type = "a self-training run"
        advice = f"Use: {format_command('headwise', 'self-train', '--resume', directory)}"
    elif count_members(directory):
        run_type = "an ensemble"
        advice = "Use headwise train, with its own more_encoders."
    else:
        run_type = "a single run"
        advice = (
            "Use headwise train. For a committee of headwise 0.5.0 or earlier, start a new run "
            "with init_from."
        )
    if run_type != expected_type:
        raise HeadwiseError(
            f"cannot resume {directory} as {expected_type}: it is {run_type}. {advice}"
        )


@contextmanager
def _mark_errors_resumable(directory: Path) -> Iterator[None]:
    """Attach `directory` to the errors after which its run can be resumed."""
    try:
        yield
    except (KeyboardInterrupt, RunFailed, WriteError, OutOfMemoryError) as error:
        if not (directory / "config.yml").exists():
            raise
        if isinstance(error, KeyboardInterrupt):
            raise RunInterrupted("The run was interrupted.", directory) from None
        is_from_nested_run = isinstance(error, RunFailed)
        reason = error.args[0] if is_from_nested_run else str(error)
        raise RunFailed(reason, directory) from None


@contextmanager
def _log_write_errors() -> Iterator[None]:
    try:
        yield
    except WriteError as error:
        logger.warning(f"Note: {error} The file is out of date, and training continues.")
