"""Find the input files of a command, and protect them from its output."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from headwise.cli.loading import parse_path_argument
from headwise.system.errors import HeadwiseError


def find_input_paths(names: list[str], suffix: str) -> list[Path | None]:
    """Expand each directory to its files with `suffix`. None is standard input."""
    paths: list[Path | None] = []
    for path in map(parse_path_argument, names or ["-"]):
        if path and path.is_dir():
            # The shell creates the target of `> parsed.conllu` before the command starts.
            files = [file for file in _walk_files(path, suffix) if not is_same_file(file, None)]
            if not files:
                raise HeadwiseError(f"the directory {path} has no {suffix} files.")
            paths += files
        elif path and not path.exists():
            raise HeadwiseError(f"cannot read {path}: there is no such file.")
        else:
            paths.append(path)
    return paths


def is_same_file(input_path: Path | None, output_path: Path | None) -> bool:
    """None is standard input or output, either of which may be redirected to a file."""
    with suppress(OSError, ValueError):
        input_status = _get_status(input_path, sys.stdin)
        output_status = _get_status(output_path, sys.stdout)
        return stat.S_ISREG(input_status.st_mode) and os.path.samestat(input_status, output_status)
    return False


def validate_output_path(output_path: Path | None, input_paths: list[Path | None]) -> None:
    for path in input_paths:
        if is_same_file(path, output_path):
            name = path or "on standard input"
            raise HeadwiseError(f"the output would overwrite the input {name}. Name another file.")


def _get_status(path: Path | None, default_stream: TextIO) -> os.stat_result:
    return path.stat() if path else os.fstat(default_stream.fileno())


def _walk_files(root: Path, suffix: str) -> Iterator[Path]:
    """Yield in sorted order. Skip hidden entries, and follow each linked directory once."""
    visited = set()

    def walk_directory(directory: Path) -> Iterator[Path]:
        visited.add(directory.resolve())
        for path in sorted(directory.iterdir()):
            if path.name.startswith("."):
                continue
            if not path.is_dir():
                if path.suffix.lower() == suffix:
                    yield path
            elif path.resolve() not in visited:
                yield from walk_directory(path)

    return walk_directory(root)
