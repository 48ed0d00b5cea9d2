"""The default handler of the `headwise` logger, and the verbosity of transformers."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class ConsoleHandler(logging.Handler):
    """Print to the current sys.stdout, which notebooks and redirect_stdout replace."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
        if sys.stdout in streams or sys.stderr in streams:
            return  # the application's own handler prints the record
        print(self.format(record), flush=True)


def configure_logger() -> None:
    """Show INFO records by default, so that `train` reports its epochs in any script."""
    logger = logging.getLogger("headwise")
    logger.addHandler(ConsoleHandler())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Disable the warnings and progress bars of transformers inside the block."""
    if "transformers" not in sys.modules:  # the import takes seconds
        yield
        return
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    previous_hook = transformers_logging.set_tqdm_hook(_create_disabled_bar)
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(previous_hook)


def _create_disabled_bar(factory: Any, args: tuple, options: dict[str, Any]) -> Any:
    return factory(*args, **options | {"disable": True})
