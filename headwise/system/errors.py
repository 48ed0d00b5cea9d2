"""Errors that the user can correct. Commands print them without a traceback."""

import difflib
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path


class HeadwiseError(Exception):
    """The config, the data or the model is invalid. The message names the cause."""


class ScorerError(HeadwiseError):
    """The return value of an edge scorer violates its contract."""


class WriteError(HeadwiseError):
    """A file could not be written, for example because the disk is full."""


class OutOfMemoryError(HeadwiseError):
    """The GPU ran out of memory."""


class Resumable(BaseException):
    """A run stopped early, and can be resumed from `directory`."""

    def __init__(self, reason: str, directory: Path) -> None:
        super().__init__(reason, directory)
        self.reason = reason
        self.directory = directory

    def __str__(self) -> str:
        directory = str(self.directory)
        return f"{self.reason} To resume, set config.resume = {directory!r} and train again."


class RunInterrupted(Resumable, KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run."""


class RunFailed(Resumable, HeadwiseError):
    """A write error or an out-of-memory error stopped a run."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error, to quote in a HeadwiseError."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def suggest_match(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the closest choice, or "" if none is close."""
    matches = difflib.get_close_matches(word.lower(), choices, n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def format_command(*arguments: object) -> str:
    """Quote a command for this platform's shell."""
    words = [str(argument) for argument in arguments]
    if sys.platform != "win32":
        return shlex.join(words)
    quoted_words = []
    for word in words:
        quoted = subprocess.list2cmdline([word])  # quotes for spaces only
        if not quoted.startswith('"') and set(word) & set("&|<>^();,'"):
            quoted = f'"{quoted}"'
        quoted_words.append(quoted)
    return " ".join(quoted_words)
