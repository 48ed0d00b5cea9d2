"""Time each command on a tiny input, on the usual one and on ten times that, with its peak memory.

python -m benchmarks.scale path/to/UD_English-EWT

The model is small, with one layer of XLM-R, so that the encoder hides no other cost.
"""

import argparse
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.timing import measure_process
from headwise import Config, Sentence
from headwise.conllu import write_conllu
from headwise.data.treebanks import load_treebank

TRAIN = "train --epochs 1 --encoder_layers 1 --mlp_dim 32 --limit_dev 100 --treebank {size}"
COMMANDS = {
    "train, empty cache": f"{TRAIN} --output_dir {{size}}/run",
    "resume, with nothing left to do": "train --resume {size}/run",
    "add-segmenter": "add-segmenter {size}/run --segmenter_epochs 1 --treebank {size}/dev.conllu",
    "parse": "parse tiny/run {size}/dev.conllu",
    "parse --confidence": "parse tiny/run {size}/dev.conllu --confidence",
    "parse --text": "parse tiny/run {size}/dev.txt --text en",
    "parse --raw": "parse usual/run {size}/dev.txt --raw --offsets",
    "parse --ensemble": "parse tiny/run {size}/dev.conllu --ensemble tiny/run",
    "parse --keep heads": "parse tiny/run {size}/dev.conllu --keep heads",
    "parse -o .csv": "parse tiny/run {size}/dev.conllu -o {size}/words.csv",
    "parse -o .xlsx": "parse tiny/run {size}/dev.conllu -o {size}/words.xlsx",
    "parse --output_dir": "parse tiny/run {size}/dev.conllu --output_dir {size}/parsed",
    "review": "review tiny/run {size}/dev.conllu -o {size}/review.html",
    "evaluate": "evaluate tiny/run {size}/dev.conllu",
    "evaluate --raw": "evaluate usual/run {size}/dev.conllu --raw",
    "evaluate a file": "evaluate {size}/dev.conllu {size}/dev.conllu",
    "report": "report tiny/run {size}/dev.conllu",
    "train on dev, batchsize 1": f"{TRAIN}/dev.conllu --batchsize 1",
    "train on dev, fine-tuned": f"{TRAIN}/dev.conllu --finetune_layers 1",
    "self-train on dev": (
        "self-train {size}/dev.conllu --treebank sample --encoder_layers 1 --mlp_dim 32 "
        "--teachers 2 --epochs 1 --student_epochs 1 --min_confidence 0"
    ),
}
PYTHON_SETUP = """
from pathlib import Path
from headwise import Parser, load_spacy_pipeline, to_dataframe
parser = Parser.load("usual/run")
text = Path("{size}/dev.txt").read_text("utf-8")
sentences = [line.split() for line in text.split("\\n\\n")]
"""
PROGRAMS = {
    "Parser.parse": "parser.parse(sentences)",
    "the same, a call for each tenth": "[parser.parse([words]) for words in sentences[::10]]",
    "Parser.parse_text": "parser.parse_text(text)",
    "parse, confidence and svg": "[(t.confidence, t.svg()) for t in parser.parse(sentences)]",
    "to_dataframe": "to_dataframe(parser.parse(sentences))",
    "nlp.pipe": "list(load_spacy_pipeline('usual/run').pipe(map(' '.join, sentences)))",
}


def make_tenfold(sentences: list[Sentence]) -> list[Sentence]:
    """Each copy ends in another word, so that none is found in the cache."""
    copies = []
    for i in range(10):
        for sentence in sentences:
            copy = replace(sentence, words=[*sentence.words[:-1], str(i)], multiword_tokens=[])
            copy.comments = ["# newpar"] if sentence.get_comment("newpar") is not None else []
            copies.append(copy)
    return copies


def main() -> None:
    arg_parser = argparse.ArgumentParser(description=__doc__)
    arg_parser.add_argument("treebank")
    arg_parser.add_argument("--run", type=Path, help="parse with this run, instead of a new one")
    arg_parser.add_argument("--only", nargs="+", choices=COMMANDS | PROGRAMS, metavar="ROW")
    args = arg_parser.parse_args()
    train, dev, *_ = load_treebank(Config(treebank=args.treebank))
    sizes = {"tiny": (train[:20], dev[:20]), "usual": (train, dev)}
    sizes["tenfold"] = make_tenfold(train), make_tenfold(dev)
    with tempfile.TemporaryDirectory() as directory:
        for size, (train, dev) in sizes.items():
            Path(directory, size).mkdir()
            if args.run:
                shutil.copytree(args.run, Path(directory, size, "run"))
            write_conllu(Path(directory, size, "train.conllu"), train)
            write_conllu(Path(directory, size, "dev.conllu"), dev)
            text = "\n\n".join(" ".join(sentence.words) for sentence in dev)
            Path(directory, size, "dev.txt").write_text(text, "utf-8")
        print(" " * 32, *(f"{size:>17}" for size in sizes))
        env = os.environ | {"HEADWISE_CACHE": f"{directory}/cache", "WANDB_MODE": "offline"}
        commands = {
            name: ["-m", "headwise", *command.split()] for name, command in COMMANDS.items()
        }
        commands |= {name: ["-c", PYTHON_SETUP + program] for name, program in PROGRAMS.items()}
        for name in args.only or commands:
            command = commands[name]
            print(f"{name:32}", end="")
            for size in sizes:
                usage = measure_process(
                    *(part.format(size=size) for part in command), cwd=directory, env=env
                )
                print(f" {usage.seconds:7.1f} s {usage.peak_gigabytes:4.1f} GB", end="")
            print(flush=True)


if __name__ == "__main__":
    main()
