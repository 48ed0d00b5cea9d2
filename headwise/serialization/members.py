"""The member directories of an ensemble. This module does not import PyTorch."""

import re
from pathlib import Path

MEMBER_NAME = re.compile(r"member-(\d+)(\.previous)?")


def get_member_name(index: int) -> str:
    return f"member-{index + 1}"


def count_members(directory: Path) -> int:
    """Return the highest member number in `directory`, or 0 for an ordinary run."""
    matches = (MEMBER_NAME.fullmatch(path.name) for path in directory.glob("member-*"))
    return max((int(match[1]) for match in matches if match), default=0)


def list_members(directory: Path, member_count: int) -> list[Path]:
    return [directory / get_member_name(index) for index in range(member_count)]
