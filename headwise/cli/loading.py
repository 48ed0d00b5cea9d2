"""The flags of every command that loads a run."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headwise import Parser


def create_run_arg_parser(name: str, description: str) -> ArgumentParser:
    arg_parser = ArgumentParser(f"headwise {name}", description=description)
    add_device_and_encoder_flags(arg_parser)
    arg_parser.add_argument("--precision", metavar="X", help="such as int8; default: the run's own")
    arg_parser.add_argument("--trust_code", action="store_true", help="run the scorer code in RUN")
    return arg_parser


def add_device_and_encoder_flags(arg_parser: ArgumentParser) -> None:
    arg_parser.add_argument("--cuda_device", default="0", metavar="X", help="a GPU index, or cpu")
    arg_parser.add_argument(
        "--encoder", action="append", metavar="DIRECTORY", help="the run's encoder, if it has moved"
    )


def load_parser(args: Namespace, *runs: str, processes: int | None = None) -> "Parser":
    from headwise import Parser

    return Parser.load(
        *runs,
        cuda_device=args.cuda_device,
        precision=args.precision,
        encoder=args.encoder,
        trust_code=args.trust_code,
        processes=processes,
    )


def parse_path_argument(name: str | None) -> Path | None:
    """Return None for standard input or output."""
    return None if name in (None, "-") else Path(str(name))
