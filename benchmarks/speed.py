"""Time headwise beside the plain loop, the peers and ufal's decoder, and print the ratios.

python -m benchmarks.speed path/to/UD_English-EWT runs/cpu
python -m benchmarks.speed path/to/UD_English-EWT runs/cpu --only training --rounds 1

The two sides of a ratio alternate. Each figure is a median over the rounds, with its range.
"""

import argparse
import json
import os
import subprocess
import tempfile
import venv
from collections import defaultdict
from itertools import accumulate, count, product
from pathlib import Path
from statistics import median
from timeit import repeat, timeit

import torch
from transformers import AutoModel

from benchmarks import decoder, plain_loop
from benchmarks.timing import format_spread, measure_process
from headwise import Config, Parser, Sentence
from headwise.conllu import read_conllu, read_sentences, write_conllu
from headwise.data.treebanks import load_treebank
from headwise.encoder.batches import pad_ids, split_by_subwords, tokenize_sentences
from headwise.encoder.feature_store import SUBWORDS_PER_BATCH
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.evaluation.metrics import compute_metrics
from headwise.system.device import resolve_device
from headwise.system.reading import TextFile
from headwise.trees.constraints import ValueCounts

BENCHMARK_DIRECTORY = Path(__file__).parent
SHORT_SENTENCE = ["The", "dog", "barked", "at", "the", "old", "postman", "."]
PEERS = ("supar", "hopsparser")
PRECISIONS = ("auto", "int8")

Timings = dict[str, list[float]]  # the seconds of each task in each round


def print_ratio(timings: Timings, task: str, baseline: str) -> None:
    ratios = [other / own for own, other in zip(timings[task], timings[baseline], strict=True)]
    times = f"{task:34}{median(timings[task]):9.3f} s   {baseline:26}"
    print(f"{times}{median(timings[baseline]):9.3f} s   {format_spread(ratios)}", flush=True)


def time_command(*args: object, check: bool = True) -> float:
    """The seconds of a whole `headwise` command."""
    return measure_process("-m", "headwise", *args, check=check).seconds


def benchmark_training(args: argparse.Namespace, directory: Path) -> None:
    jobs = {
        "the default run, empty cache": ("config-example.yml", "default-cache"),
        "the default run, warm cache": ("config-example.yml", "default-cache"),
        "cpu.yml, empty cache": ("configs/cpu.yml", "preset-cache"),
    }
    timings: Timings = defaultdict(list)
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory(dir=directory) as round_directory:
            for task, (config, cache) in jobs.items():
                arguments = ["--config", BENCHMARK_DIRECTORY.parent / config]
                arguments += ["--treebank", args.treebank]
                arguments += ["--output_dir", Path(round_directory, task)]
                env = os.environ | {"HEADWISE_CACHE": f"{round_directory}/{cache}"}
                usage = measure_process("-m", "headwise", "train", *arguments, env=env)
                print(f"{task}: {usage.seconds:.0f} s, {usage.peak_gigabytes:.1f} GB", flush=True)
                timings[task].append(usage.seconds)
        plain_seconds = plain_loop.project_run_time(args.treebank)
        for baseline, seconds in plain_seconds.items():
            timings[baseline].append(seconds)
    for task, baseline in product(jobs, plain_seconds):
        print_ratio(timings, task, baseline)


def benchmark_parsing(args: argparse.Namespace, directory: Path) -> None:
    gold = load_treebank(Config(treebank=args.treebank)).dev
    dev = directory / "dev.conllu"
    write_conllu(dev, gold)
    timings: Timings = defaultdict(list)
    for _, name in product(range(args.rounds), PEERS + PRECISIONS):
        if name in PEERS:
            seconds = time_peer(name, args, dev, directory / name)
        else:
            parser = Parser.load(args.run, precision=name)
            seconds = time_loaded_parser(parser, dev, directory / name)
        timings[f"dev, {name}"].append(seconds[0])
        timings[f"one sentence, {name}"].append(seconds[1])
    for precision, peer, task in product(PRECISIONS, PEERS, ("dev", "one sentence")):
        print_ratio(timings, f"{task}, {precision}", f"{task}, {peer}")
    for name in PEERS + PRECISIONS:
        trees = read_conllu(directory / name, check_trees=False)
        print(f"UAS of {name}: {compute_metrics(gold, trees)['uas']:.2%}")


def time_loaded_parser(parser: Parser, source: Path, target: Path) -> list[float]:
    """As peers.py does it: the seconds for a file, and for one short sentence."""
    # Each call gets a new sentence, or the parser would still have its features.
    sentences = ([str(n), *SHORT_SENTENCE[1:]] for n in count())
    sentence_seconds = median(repeat(lambda: parser.parse([next(sentences)]), number=1, repeat=50))
    trees = parser.stream_sentences(read_sentences(TextFile(source)), None, None, ValueCounts())
    return [timeit(lambda: write_conllu(target, trees), number=1), sentence_seconds]


def time_peer(name: str, args: argparse.Namespace, source: Path, target: Path) -> list[float]:
    python = args.peers / "venv/bin/python"
    model = args.peers / name
    if not python.exists():
        venv.create(args.peers / "venv", with_pip=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-r", BENCHMARK_DIRECTORY / "peers.txt"], check=True
        )
    script = [python, "-I", BENCHMARK_DIRECTORY / "peers.py", name, model]
    if not model.exists():
        files = [args.peers / "train.conllu", args.peers / "dev.conllu"]
        data = load_treebank(Config(treebank=args.treebank, limit_train=2000, limit_dev=20))
        write_conllu(files[0], data.train)
        write_conllu(files[1], data.dev)
        subprocess.run([*script, "train", *files], check=True)
    output = subprocess.run(
        [*script, "time", source, target, *SHORT_SENTENCE], check=True, capture_output=True
    )
    return json.loads(output.stdout.splitlines()[-1])


def benchmark_commands(args: argparse.Namespace, directory: Path) -> None:
    train = load_treebank(Config(treebank=args.treebank)).train
    file = directory / "in.conllu"
    totals = accumulate(len(sentence.words) for sentence in train)
    write_conllu(file, [s for s, total in zip(train, totals, strict=True) if total <= 50_000])
    short_file = directory / "short.conllu"
    write_conllu(short_file, [Sentence(SHORT_SENTENCE)])
    Parser.load(args.run, precision="int8").parse([SHORT_SENTENCE])  # converts the weights, once

    timings: Timings = defaultdict(list)
    for _ in range(args.rounds):
        timings["a bare pass of 12 layers"].append(time_bare_pass(read_conllu(file)))
        for precision in PRECISIONS:
            seconds = time_command("parse", args.run, file, "--precision", precision)
            timings[f"parse 50,000 words, {precision}"].append(seconds)
        timings["parse one sentence"].append(time_command("parse", args.run, short_file))
        timings["import torch"].append(measure_process("-c", "import torch").seconds)
        timings["--help"].append(time_command("train", "--help"))
        timings["an invalid config"].append(time_command("train", "--epochs=0", check=False))
    for precision in PRECISIONS:
        print_ratio(timings, f"parse 50,000 words, {precision}", "a bare pass of 12 layers")
    for task in ("parse one sentence", "--help", "an invalid config"):
        print_ratio(timings, task, "import torch")


@torch.inference_mode()
def time_bare_pass(sentences: list[Sentence]) -> float:
    """The encoder alone, loaded and with the words tokenised, in the batches that we use."""
    device = resolve_device("0")
    xlmr = AutoModel.from_pretrained(Config().encoder).to(device)
    examples = tokenize_sentences(
        sentences, SubwordTokenizer(PretrainedCheckpoint(Config().encoder))
    )
    rows = sorted((example.ids for example in examples), key=len)
    batches = [pad_ids(batch, 1, device) for batch in split_by_subwords(rows, SUBWORDS_PER_BATCH)]
    return timeit(lambda: [xlmr(*batch)[0].sum().item() for batch in batches], number=1)


def benchmark_decoding(args: argparse.Namespace, _: Path) -> None:
    decoder.main(Parser.load(args.run), load_treebank(Config(treebank=args.treebank)).dev)


def main() -> None:
    parts = {
        "training": benchmark_training,
        "parsing": benchmark_parsing,
        "commands": benchmark_commands,
        "decoding": benchmark_decoding,
    }
    arg_parser = argparse.ArgumentParser(description=__doc__)
    arg_parser.add_argument("treebank")
    arg_parser.add_argument("run", help="of configs/cpu.yml")
    arg_parser.add_argument("--rounds", type=int, default=3)
    arg_parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arg_parser.add_argument(
        "--peers", type=Path, default="build/peers", help="kept for the next time"
    )
    args = arg_parser.parse_args()
    for name in args.only:
        with tempfile.TemporaryDirectory() as directory:
            os.environ |= {"HEADWISE_CACHE": f"{directory}/cache", "WANDB_MODE": "offline"}
            os.environ["WANDB_DIR"] = directory
            parts[name](args, Path(directory))


if __name__ == "__main__":
    main()
