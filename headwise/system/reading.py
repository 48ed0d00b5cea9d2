"""Read text incrementally from a file, a pipe or a terminal."""

import io
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from queue import Empty, Queue
from threading import Thread
from typing import NamedTuple, TextIO

from headwise.system.errors import HeadwiseError

MAX_LINE_LENGTH = 1_000_000  # characters
INVALID_CHARACTER = re.compile("[\0\udc80-\udcff]")  # surrogateescape maps invalid bytes to these
BYTE_ORDER_MARK = "\ufeff"
IDLE_TIMEOUT = 0.2  # seconds

Line = tuple[int, str]  # the line number, and the text with its line break


class Pause(NamedTuple):
    """An event in a stream: no input has arrived for IDLE_TIMEOUT seconds."""

    is_terminal: bool


class TextFile:
    """A UTF-8 file, or standard input if `path` is None."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.name = str(path or "standard input")

    def open_file(self) -> TextIO:
        return open(
            self.path or sys.stdin.fileno(),
            encoding="utf-8-sig",
            errors="surrogateescape",
            newline="",
            closefd=bool(self.path),
        )

    def format_location(self, line_number: int) -> str:
        return f"{self.name}, line {line_number}"

    def read_chunks(self) -> Iterator[Line]:
        """Yield the lines. One longer than MAX_LINE_LENGTH comes in chunks with the same number."""
        try:
            with self.open_file() as file:
                line_number = 1
                while chunk := file.readline(MAX_LINE_LENGTH + 1):
                    if INVALID_CHARACTER.search(chunk):
                        location = self.format_location(line_number)
                        raise HeadwiseError(f"{location}: not UTF-8 text. Save the file as UTF-8.")
                    yield line_number, chunk
                    if chunk.endswith(("\n", "\r")):
                        line_number += 1
        except OSError as error:
            raise HeadwiseError(f"cannot read {self.name}: {error.strerror}") from None

    def read_whole_lines(self) -> Iterator[Line]:
        for line_number, chunk in self.read_chunks():
            if len(chunk) > MAX_LINE_LENGTH:
                raise HeadwiseError(
                    f"{self.format_location(line_number)}: the line exceeds the limit of "
                    f"{MAX_LINE_LENGTH:,} characters. Split it into shorter lines."
                )
            yield line_number, chunk

    def read_lines(self) -> Iterator[Line]:
        """Remove the byte order mark that starts each part of a concatenated file."""
        for line_number, line in self.read_whole_lines():
            yield line_number, line.removeprefix(BYTE_ORDER_MARK)

    def is_stream(self) -> bool:
        """Whether this is a terminal or a pipe, whose writer may wait for a response."""
        with suppress(OSError):  # reading reports the error
            status = self.path.stat() if self.path else os.fstat(sys.stdin.fileno())
            return not stat.S_ISREG(status.st_mode)
        return False

    def is_terminal(self) -> bool:
        return self.path is None and sys.stdin.isatty()


class StringFile(TextFile):
    def __init__(self, text: str, name: str) -> None:
        self.text = text.removeprefix(BYTE_ORDER_MARK)
        self.name = name

    def open_file(self) -> TextIO:
        return io.StringIO(self.text, newline="")


def detect_pauses(lines: Iterator[Line], is_terminal: bool) -> Iterator[Line | Pause]:
    """Read `lines` in a thread, and insert a Pause whenever the input becomes idle."""
    queue: Queue[Line | HeadwiseError | None] = Queue(maxsize=16)
    Thread(target=_fill_queue, args=[queue, lines], daemon=True).start()
    timeout = None  # block until there is input to respond to
    while True:
        try:
            item = queue.get(timeout=timeout)
        except Empty:
            yield Pause(is_terminal)
            timeout = None
            continue
        if item is None:
            return
        if isinstance(item, HeadwiseError):
            raise item
        yield item
        timeout = IDLE_TIMEOUT


def read_text(path: Path, max_length: int = 100_000_000) -> str:
    lines = []
    length = 0
    for _, line in TextFile(path).read_lines():
        lines.append(line)
        length += len(line)
        if length > max_length:
            raise HeadwiseError(f"{path} exceeds the limit of {max_length:,} characters.")
    return "".join(lines)


def _fill_queue(queue: Queue, lines: Iterator[Line]) -> None:
    try:
        for line in lines:
            queue.put(line)
        queue.put(None)
    except HeadwiseError as error:
        queue.put(error)
