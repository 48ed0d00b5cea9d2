"""headwise parse --output_dir: one output file per input file."""

import sys
import time
from datetime import timedelta
from functools import partial
from itertools import chain
from pathlib import Path

from headwise.cli.file_parser import FileParser
from headwise.cli.inputs import find_input_paths, validate_output_path
from headwise.system.errors import HeadwiseError
from headwise.system.files import translate_write_errors, validate_writable
from headwise.trees.constraints import ValueCounts

MAX_WAIT = timedelta(days=365)  # for the other processes of torchrun, whose files may be longer
MAX_SHARED_FILE_SIZE = 2_000_000  # bytes; a larger file is itself divided among the processes


def parse_corpus(file_parser: FileParser, names: list[str], output_directory: Path) -> None:
    """Skip the files whose output exists. An invalid file is reported, and the others continue."""
    all_pairs = _pair_paths(names, file_parser.input_suffix, output_directory)
    with translate_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    validate_writable(output_directory)

    import torch

    from headwise.system import distributed
    from headwise.system.progress import show_progress

    distributed.join_process_group(torch.device("cpu"), MAX_WAIT)
    pairs = [pair for pair in distributed.shard_by_rank(all_pairs) if _is_unfinished(*pair)]
    pairs.sort(key=lambda pair: _is_large(pair[0]))
    small_pairs = [pair for pair in pairs if not _is_large(pair[0])]

    parse_pair = partial(_parse_pair, file_parser)
    small_results = file_parser.parser.map_tasks(parse_pair, small_pairs) if pairs else []
    results = chain(small_results, map(parse_pair, pairs[len(small_pairs) :]))
    counts = ValueCounts()
    failure_count = 0
    for result in show_progress("files", results, len(pairs)):
        if isinstance(result, HeadwiseError):
            print(f"error: {result}", file=sys.stderr)
            failure_count += 1
        else:
            counts.add_counts(result)
    if counts.kept or counts.replaced:
        print(counts, file=sys.stderr)

    # All processes wait here, because torchrun stops the others as soon as one fails.
    attempt_count = sum(distributed.gather_objects(len(pairs)))
    failure_count = sum(distributed.gather_objects(failure_count))
    if distributed.is_main_process():
        summary = (
            f"{attempt_count - failure_count:,} files parsed, "
            f"{len(all_pairs) - attempt_count:,} already finished, {failure_count:,} failed."
        )
        if failure_count:
            raise HeadwiseError(summary)
        print(summary, file=sys.stderr)


def _pair_paths(names: list[str], suffix: str, output_directory: Path) -> list[tuple[Path, Path]]:
    """Return each input with its output, which has the same relative path."""
    input_by_output: dict[Path, Path] = {}
    for root in map(Path, names):
        is_output_inside = root.resolve() in output_directory.resolve().parents
        for path in filter(None, find_input_paths([str(root)], suffix)):
            is_in_output = path.resolve().is_relative_to(output_directory.resolve())
            if is_output_inside and is_in_output and suffix == ".conllu":
                continue  # the output of an earlier run
            relative_path = path.relative_to(root) if root.is_dir() else Path(path.name)
            output_path = output_directory / relative_path.with_suffix(".conllu")
            validate_output_path(output_path, [path])
            if (other := input_by_output.setdefault(output_path, path)) != path:
                raise HeadwiseError(f"{other} and {path} would both be written to {output_path}.")
    return [(path, output_path) for output_path, path in input_by_output.items()]


def _is_unfinished(path: Path, output_path: Path) -> bool:
    """An output is never overwritten, since it may have been corrected. A stale one is an error."""
    return not output_path.exists() or _is_stale(path, output_path)


def _is_stale(path: Path, output_path: Path) -> bool:
    if not (path.exists() and output_path.exists()):
        return False
    return output_path.stat().st_mtime < path.stat().st_mtime <= time.time()


def _is_large(path: Path) -> bool:
    return path.exists() and path.stat().st_size > MAX_SHARED_FILE_SIZE


def _parse_pair(file_parser: FileParser, pair: tuple[Path, Path]) -> ValueCounts | HeadwiseError:
    path, output_path = pair
    if _is_stale(path, output_path):
        return HeadwiseError(f"{path} is newer than {output_path}. Delete that to parse it again.")
    try:
        with translate_write_errors(output_path):
            output_path.parent.mkdir(parents=True, exist_ok=True)
        return file_parser.parse_files([path], output_path)
    except HeadwiseError as error:
        return error
