"""The setup of a command's process, and its exit status."""

import atexit
import gc
import io
import signal
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headwise.system.errors import HeadwiseError, Resumable, format_command

PACKAGE_DIRECTORY = Path(__file__).parent.parent


@contextmanager
def command(*subcommand: str) -> Iterator[None]:
    """Exit on a HeadwiseError with its message alone. `subcommand` is for the command to resume.

    Any other exception may come from the user's own class, and so keeps its traceback.
    """
    gc.set_threshold(50_000)  # frequent collections cost seconds, and free little
    atexit.register(_skip_final_collection)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # handle it like Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for file names that are not UTF-8
    try:
        yield
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        sys.exit(141)
    except HeadwiseError as error:
        reason = error.reason if isinstance(error, Resumable) else error
        print(f"error: {reason}", file=sys.stderr)
        _print_resume_command(error, subcommand)
        sys.exit(1)
    except OSError as error:
        if not _is_raised_by_package(error):
            raise
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interruption:
        print("\ninterrupted", file=sys.stderr)
        _print_resume_command(interruption, subcommand)
        sys.exit(130)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # its bindings would report each uncollected object as a leak
        gc.freeze()


def _is_raised_by_package(error: OSError) -> bool:
    """Whether this package made the failed call, directly or through a library."""
    library_paths = [sysconfig.get_path(name) for name in ("stdlib", "purelib")]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).is_relative_to(PACKAGE_DIRECTORY):
            return True
        if not frame.filename.startswith(("<frozen", *library_paths)):
            return False
    return False


def _print_resume_command(error: BaseException, subcommand: tuple[str, ...]) -> None:
    if not isinstance(error, Resumable):
        return
    argument_count = len(sys.argv) - 1
    program = sys.orig_argv[: len(sys.orig_argv) - argument_count]
    if sys.platform == "win32":  # where Python cannot run the path of a console script
        program = ["python", "-m", "headwise"] if subcommand else ["python", sys.argv[0]]
    flags = ["--trust_code"] if "--trust_code" in sys.argv else []
    resume_command = format_command(*program, *subcommand, "--resume", error.directory, *flags)
    print(f"To resume: {resume_command}", file=sys.stderr)
