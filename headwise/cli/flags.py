"""Read a Config from the command line, where every key is a flag."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from headwise.config import Config, is_null, read_settings, read_yaml
from headwise.system.errors import HeadwiseError, suggest_match


def read_config(argv: Sequence[str] | None = None, prog: str | None = None) -> Config:
    """Return the config in config.yml, or in the file of --config, overridden by the flags.

    `argv` defaults to sys.argv[1:], and `prog` is the program's name in the usage message.
    """
    arg_parser = create_config_arg_parser(prog, "Train a dependency parser.")
    return build_config(parse_flags(arg_parser, sys.argv[1:] if argv is None else argv))


def create_config_arg_parser(prog: str | None, description: str) -> argparse.ArgumentParser:
    arg_parser = argparse.ArgumentParser(
        prog,
        description=f"{description} config-example.yml explains each key.",
        epilog="An argument of your own class's constructor is a flag too.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    arg_parser.add_argument("--config", metavar="FILE", help="default: config.yml")
    for key, field in Config.model_fields.items():
        # A boolean flag may omit its value. A sweep passes one, as in --key=True.
        options: dict[str, Any] = {"nargs": "?", "const": True} if field.annotation is bool else {}
        arg_parser.add_argument(
            f"--{key}", metavar="X", help=f"default: {field.default}", **options
        )
    return arg_parser


def parse_flags(arg_parser: argparse.ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    """An unknown flag may be an argument of the scorer's constructor, which is validated later."""
    names = {word[2:].partition("=")[0] for word in argv if word.startswith("--")}
    for name in filter(str.isidentifier, names):
        with suppress(argparse.ArgumentError):  # the flag is already defined
            arg_parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    flags, unknown_flags = arg_parser.parse_known_args(argv)
    if unknown_flags:
        flag = unknown_flags[0]
        known_flags = [f"--{key}" for key in Config.model_fields]
        suggestion = suggest_match(flag.partition("=")[0], known_flags)
        raise HeadwiseError(f"unknown flag {flag!r}.{suggestion}")
    return vars(flags)


def build_config(flags: dict[str, Any]) -> Config:
    overrides = dict(flags)
    path = overrides.pop("config", None)
    if not is_null(overrides.get("resume")):
        # The run has its own settings. A file in --config must agree with them, like a flag.
        file_values = read_yaml(Path(path)) if path else {}
        explicit_values = {key: value for key, value in file_values.items() if not is_null(value)}
        return Config.from_values(read_settings(None, explicit_values | overrides))
    if path is None and Path("config.yml").exists():
        path = "config.yml"
    elif path is None:
        print("No config.yml here, so the defaults apply.")
    return Config.from_values(read_settings(path, overrides))
