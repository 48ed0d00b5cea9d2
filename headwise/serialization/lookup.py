"""Resolve the name of a run to its saved models, on disk or on the Hugging Face Hub."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download

from headwise.architectures import SOURCE_FILE
from headwise.config import locate_run
from headwise.serialization.members import count_members, list_members
from headwise.serialization.saved_model import (
    SavedModel,
    has_model,
    read_ensemble_metadata,
    read_model,
)
from headwise.system.errors import HeadwiseError, format_command, summarize_error
from headwise.system.files import resolve_directory

RunPath = str | Path  # a run directory, its model/ directory, or a Hub id
SHIPPED_RUN_ADVICE = "To use the parser that ships with headwise, name the run multilingual."
HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:@(.+))?")
HUB_FILES = ["model/*.json", "model/*.safetensors", f"model/*{SOURCE_FILE}", "metrics.jsonl"]
# Names that are paths even if they do not exist, so that a typo downloads no other user's model.
LOCAL_PATH = re.compile(
    r"(runs?|out|outputs?|models?|results|checkpoints|experiments|build|tmp)/.*"
    r"|.*/(model|student|(teacher|member)-[\d-]+)"
)


def read_models(run: RunPath) -> list[SavedModel]:
    """Return the run's model, or the model of each member of an ensemble."""
    return [read_model(directory) for directory in find_model_directories(run)]


def read_single_model(run: RunPath) -> SavedModel:
    first, *others = find_model_directories(run)
    if others:
        raise HeadwiseError(f"{run} is an ensemble. Name one member, such as {first}.")
    return read_model(first)


def find_model_directories(run: RunPath) -> list[Path]:
    run_directory = locate_run(run)
    hub_id = HUB_ID.fullmatch(run) if isinstance(run, str) else None
    if hub_id and not _is_local_path(hub_id[0]):
        run_directory = _download_run(hub_id[1], hub_id[2])

    for directory in (run_directory / "model", run_directory):
        if has_model(directory):
            return [directory]
        if members := _find_saved_members(resolve_directory(directory)):
            return members
    if count_members(run_directory):
        command = format_command("--resume", run_directory)
        raise HeadwiseError(f"{run_directory} is an unfinished ensemble. To finish it: {command}")
    if not run_directory.exists():
        raise HeadwiseError(f"there is no run at {run_directory}. {SHIPPED_RUN_ADVICE}")
    raise HeadwiseError(f"{run_directory} has no finished epoch: model/model.json is missing.")


def _find_saved_members(directory: Path) -> list[Path]:
    """Return [] if `directory` is not an ensemble's model/, and raise if it is incomplete."""
    metadata = read_ensemble_metadata(directory)
    if metadata:
        member_count = metadata.member_count
    elif any(map(has_model, list_members(directory, count_members(directory)))):
        # Without ensemble.json, the members' runs next to model/ are the only record.
        member_count = max(2, count_members(directory), count_members(directory.parent))
    else:
        return []
    members = list_members(directory, member_count)
    for member in members:
        if not has_model(member):
            raise HeadwiseError(
                f"{directory} is an ensemble of {member_count} models, but {member} is missing."
            )
    return members


def _is_local_path(name: str) -> bool:
    if Path(name.partition("/")[0]).exists():
        return True
    return "@" not in name and bool(LOCAL_PATH.fullmatch(name))


def _download_run(name: str, revision: str | None) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=HUB_FILES))
    except Exception as error:  # the HTTP library and its exceptions differ between versions
        raise HeadwiseError(
            f"{name} is not a local directory, and cannot be downloaded from the Hugging Face Hub "
            f"({summarize_error(error)}). {SHIPPED_RUN_ADVICE}"
        ) from None
