"""Retry requests that the Hugging Face Hub rejects with HTTP 429."""

import logging
import re
import time
from collections.abc import Callable
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")
MAX_RETRIES = 5
DEFAULT_DELAY = 10  # seconds
MAX_DELAY = 300  # the length of the Hub's rate limit window


def retry_when_rate_limited(request: Callable[[], T]) -> T:
    """A whole class may share one IP address, and so one rate limit."""
    for _ in range(MAX_RETRIES):
        try:
            return request()
        except Exception as error:  # the HTTP library and its exceptions differ between versions
            delay = _get_retry_delay(error)
            if delay is None:
                raise
        logger.warning(f"The Hugging Face Hub's rate limit is reached. Retrying in {delay} s.")
        time.sleep(delay)
    return request()


def _get_retry_delay(error: BaseException | None) -> int | None:
    """Return the delay that the response asks for, or None if no 429 caused `error`."""
    while error:
        response = getattr(error, "response", None)
        if response is not None and response.status_code == 429:
            reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
            seconds = reset[1] if reset else response.headers.get("Retry-After", "")
            return min(int(seconds), MAX_DELAY) + 1 if seconds.isdecimal() else DEFAULT_DELAY
        error = error.__cause__
    return None
