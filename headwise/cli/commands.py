"""The `headwise` command."""

import sys
from argparse import ArgumentParser

from headwise import __version__
from headwise.cli import check, evaluate, parse, review, serve, train
from headwise.cli.process import command

COMMANDS = {
    "train": train.run_train,
    "self-train": train.run_self_train,
    "add-segmenter": train.run_add_segmenter,
    "check": check.run_check,
    "parse": parse.run_parse,
    "review": review.run_review,
    "serve": serve.run_serve,
    "evaluate": evaluate.run_evaluate,
    "report": evaluate.run_report,
    "curves": evaluate.run_curves,
}


def main() -> None:
    arg_parser = ArgumentParser("headwise", description="A neural dependency parser.")
    arg_parser.add_argument("--version", action="version", version=f"headwise {__version__}")
    arg_parser.add_argument("command", choices=COMMANDS, help="see: headwise COMMAND --help")
    name = arg_parser.parse_args(sys.argv[1:2]).command
    with command(name):
        COMMANDS[name](sys.argv[2:])
