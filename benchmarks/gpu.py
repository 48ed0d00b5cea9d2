"""Run the CUDA tests, then time each preset and parsing on the GPU, and print a table.

python -m benchmarks.gpu path/to/UD_English-EWT

The default run and the plain loop alternate. Each time is a median, with its range.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from timeit import timeit

from benchmarks import plain_loop
from benchmarks.timing import format_spread
from headwise import Config, Parser
from headwise.architectures import build_model
from headwise.data.treebanks import load_treebank
from headwise.system.device import describe_device, resolve_device
from min_train import train

ROOT = Path(__file__).parent.parent
REPEATS = 3
MODES = {"eager": False, "with cuda_graphs": True}
PRESETS = {
    "cpu.yml": ("configs/cpu.yml", {}),
    "cpu.yml with 8 tuned layers": ("configs/cpu.yml", {"finetune_layers": 8}),
    "fast.yml": ("configs/fast.yml", {}),
}


def print_row(task: str, result: str) -> None:
    print(f"| {task} | {result} |", flush=True)


def time_epochs(config: Config) -> list[float]:
    """Train, and return the seconds of each epoch, including dev."""
    directory = train(config, config.treebank, build_model(config))
    rows = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    return [row["seconds"] for row in rows]


def benchmark_default_run(treebank: str, directory: Path) -> None:
    epoch_seconds: dict[str, list[float]] = {mode: [] for mode in MODES}
    ratios: dict[str, list[float]] = {mode: [] for mode in MODES}
    for repeat in range(REPEATS):
        plain_seconds = plain_loop.project_run_time(treebank)["plain loop"] / Config().epochs
        for mode, cuda_graphs in MODES.items():
            config = Config(treebank=treebank, epochs=3, cuda_graphs=cuda_graphs)
            seconds = time_epochs(config.copy_with(output_dir=directory / f"{mode}-{repeat}"))[-1]
            epoch_seconds[mode].append(seconds)
            ratios[mode].append(plain_seconds / seconds)
    for mode in MODES:
        print_row(f"an epoch of the default run, {mode}, s", format_spread(epoch_seconds[mode]))
        print_row("the plain loop's epoch, as a multiple of that", format_spread(ratios[mode]))


def benchmark_preset(name: str, treebank: str, directory: Path) -> None:
    path, settings = PRESETS[name]
    config = Config.load(ROOT / path, treebank=treebank, epochs=1 + REPEATS, **settings)
    for mode, cuda_graphs in MODES.items():
        run = directory / f"{name}-{mode}"
        config = config.copy_with(output_dir=run, cuda_graphs=cuda_graphs, segmenter_epochs=1)
        first, *others = time_epochs(config)
        result = f"{format_spread(others)}; the first {first:.1f}"
        print_row(f"an epoch of {name}, {mode}, s", result)

    trees = load_treebank(config).train
    parser = Parser.load(run)
    rates = []
    for part in range(REPEATS + 1):  # different text each time; the first call warms up
        sample = trees[part :: REPEATS + 1]
        text = "\n\n".join(tree.text for tree in sample)
        seconds = timeit(lambda text=text: parser.parse_text(text), number=1)
        rates.append(sum(map(len, sample)) / seconds)
    print_row(f"raw text with {name}, words per second", format_spread(rates[1:], ",.0f"))


def main() -> None:
    arg_parser = argparse.ArgumentParser(description=__doc__)
    arg_parser.add_argument("treebank")
    arg_parser.add_argument("--skip_tests", action="store_true")
    args = arg_parser.parse_args()
    device = resolve_device("0")
    if device.type != "cuda":
        sys.exit("CUDA is not available.")
    if not args.skip_tests:
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", ROOT / "tests/test_cuda.py"], check=True
        )

    logging.getLogger("headwise").setLevel(logging.WARNING)
    print_row(describe_device(device, "0"), "median (range)")
    print_row("---", "---")
    with tempfile.TemporaryDirectory() as directory:
        os.environ |= {"HEADWISE_CACHE": f"{directory}/cache", "WANDB_MODE": "disabled"}
        benchmark_default_run(args.treebank, Path(directory))
        for name in PRESETS:
            benchmark_preset(name, args.treebank, Path(directory))


if __name__ == "__main__":
    main()
