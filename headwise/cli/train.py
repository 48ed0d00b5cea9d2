"""The commands that train."""

from argparse import ArgumentParser
from pathlib import Path

from headwise.cli.flags import build_config, create_config_arg_parser, parse_flags, read_config
from headwise.cli.loading import add_device_and_encoder_flags
from headwise.config import Config


def run_train(argv: list[str]) -> None:
    config = read_config(argv, prog="headwise train")
    config.validate_built_in_keys()

    from train_ensemble import train_from_config

    train_from_config(config)


def run_self_train(argv: list[str]) -> None:
    description = "Learn from few trees and many unlabelled sentences."
    arg_parser = create_config_arg_parser("headwise self-train", description)
    arg_parser.add_argument("sentences", nargs="?", help="CoNLL-U, or text")
    flags = parse_flags(arg_parser, argv)
    sentences = flags.pop("sentences", None)
    config = build_config(flags)
    if not sentences and not config.resume:
        arg_parser.error("name the file of sentences")
    config.validate_built_in_keys()

    from self_train import self_train

    self_train(config, sentences)


def run_add_segmenter(argv: list[str]) -> None:
    description = "Train a segmenter for a run, so that it can parse raw text."
    arg_parser = ArgumentParser("headwise add-segmenter", description=description)
    arg_parser.add_argument("run", type=Path, metavar="RUN", help="a run's directory")
    arg_parser.add_argument("--treebank", metavar="X", help="default: the run's own")
    arg_parser.add_argument("--segmenter_epochs", metavar="X", help="default: by the data's size")
    arg_parser.add_argument("--replace", action="store_true", help="overwrite its segmenter")
    add_device_and_encoder_flags(arg_parser)
    args = arg_parser.parse_args(argv)
    overrides = Config.load(
        None,
        treebank=args.treebank,
        segmenter_epochs=args.segmenter_epochs,
        cuda_device=args.cuda_device,
    )

    from headwise.training.add_segmenter import add_segmenter

    add_segmenter(args.run, overrides, args.encoder or [], args.replace)
