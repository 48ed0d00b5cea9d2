"""Atomic writes of files and directories."""

import errno
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from platformdirs import user_cache_path

from headwise.system.errors import WriteError

DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
TEMPORARY_GLOB = f".{'?' * 32}.tmp"
BACKUP_SUFFIX = ".previous"


def get_cache_directory() -> Path:
    return Path(os.environ.get("HEADWISE_CACHE") or user_cache_path("headwise")).expanduser()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds."""
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/null
        with _translate_disk_errors(path):
            yield path
        return
    target = path.resolve()  # so that a symlink is preserved
    temporary_path = _make_temporary_path(target)
    with translate_write_errors(path):
        temporary_path.touch()
    try:
        with suppress(FileNotFoundError):
            shutil.copymode(target, temporary_path)
        with _translate_disk_errors(path):
            yield temporary_path
        with translate_write_errors(path):
            temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_output(path: Path | None) -> Iterator[TextIO]:
    """Open `path` for an atomic write of UTF-8 text. None opens standard output."""
    # A file name that is not UTF-8 has surrogates, and may be quoted in the output.
    options: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": "\n"}
    if path:
        with write_atomically(path) as temporary_path, temporary_path.open("w", **options) as file:
            yield file
        return
    with (
        _translate_disk_errors("standard output"),
        open(sys.stdout.fileno(), "w", closefd=False, **options) as file,
    ):
        yield file


def update_directory(directory: Path, files: dict[str, bytes]) -> None:
    """Replace `files` in `directory` atomically, and retain its other files.

    A rename cannot overwrite a directory, so the old one is first renamed to a backup.
    """
    temporary_path = _make_temporary_path(directory)
    backup = _get_backup_path(directory)
    try:
        with translate_write_errors(directory):
            temporary_path.mkdir()
            current_directory = resolve_directory(directory)
            if current_directory.exists():
                _copy_directory(current_directory, temporary_path, excluded_names=files)
        for name, content in files.items():
            with translate_write_errors(directory / name):
                (temporary_path / name).parent.mkdir(exist_ok=True)
                (temporary_path / name).write_bytes(content)
        with translate_write_errors(directory):
            if directory.exists():
                shutil.rmtree(backup, ignore_errors=True)
                directory.replace(backup)
            temporary_path.replace(directory)
        shutil.rmtree(backup, ignore_errors=True)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def resolve_directory(directory: Path) -> Path:
    """Return `directory`, or its backup if `update_directory` was killed between its renames."""
    backup = _get_backup_path(directory)
    if not directory.exists() and backup.exists():
        return backup
    return directory


def validate_writable(directory: Path) -> None:
    with translate_write_errors(directory), tempfile.TemporaryFile(dir=directory):
        pass


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files of a killed process."""
    for path in directory.glob(TEMPORARY_GLOB):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to a WriteError that names `path`."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror}.") from None


@contextmanager
def _translate_disk_errors(path: Path | str) -> Iterator[None]:
    """Convert only DISK_ERRNOS, because the block is the caller's code and may raise others."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_ERRNOS:
            raise
        raise WriteError(f"cannot write {path}: {error.strerror}.") from None


def _copy_directory(source: Path, target: Path, excluded_names: Iterable[str]) -> None:
    def get_ignored_names(directory: str, _: list[str]) -> Iterable[str]:
        return excluded_names if Path(directory) == source else []

    shutil.copytree(source, target, symlinks=True, ignore=get_ignored_names, dirs_exist_ok=True)


def _make_temporary_path(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.tmp")


def _get_backup_path(directory: Path) -> Path:
    return directory.with_name(directory.name + BACKUP_SUFFIX)
