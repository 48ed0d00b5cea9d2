"""headwise check"""

import sys
from pathlib import Path

from headwise.cli.flags import build_config, create_config_arg_parser, parse_flags
from headwise.config import Config
from headwise.system.errors import HeadwiseError
from headwise.system.files import validate_writable
from headwise.system.tables import validate_table_path, write_table

DEFAULT_TIMEOUT = 300  # seconds per submission
LEVEL_LABELS = {"fatal": "FAULT", "fault": "FAULT", "hint": "hint", "skipped": "skip", "ok": "ok"}


def run_check(argv: list[str]) -> None:
    description = "Check edge scorers for the usual mistakes."
    arg_parser = create_config_arg_parser("headwise check", description)
    add_argument = arg_parser.add_argument
    add_argument("scorers", nargs="+", metavar="FILE.py[:Class]", help="or a built-in, such as mlp")
    add_argument("--trial", action="store_true", help="also train each one briefly")
    add_argument("-o", "--output", type=Path, metavar="TABLE", help="one row per scorer")
    add_argument("--timeout", type=float, metavar="SECONDS", help=f"default: {DEFAULT_TIMEOUT}")
    flags = parse_flags(arg_parser, argv)
    scorers = flags.pop("scorers")
    with_trial = flags.pop("trial", False)
    output_path = flags.pop("output", None)
    timeout = flags.pop("timeout", None)
    config = build_config(flags)

    if len(scorers) == 1 and not (with_trial or output_path or timeout):
        has_failure = _check_single_scorer(scorers[0], config)
    else:
        timeout = timeout or DEFAULT_TIMEOUT
        has_failure = _check_submissions(scorers, config, with_trial, timeout, output_path)
    if has_failure:
        sys.exit(1)


def _check_single_scorer(name: str, config: Config) -> bool:
    from headwise.checks.discovery import resolve_scorer
    from headwise.checks.full_check import check_scorer

    architecture, factory = resolve_scorer(name)
    if architecture != name:
        print(f"Checking {architecture}")
    diagnostics = check_scorer(factory, config.copy_with(architecture=architecture)).diagnostics
    for diagnostic in diagnostics:
        print(f"{LEVEL_LABELS[diagnostic.level]:5}  {diagnostic.check}: {diagnostic.message}")
    return any(diagnostic.is_failure for diagnostic in diagnostics)


def _check_submissions(
    names: list[str], config: Config, with_trial: bool, timeout: float, output_path: Path | None
) -> bool:
    if not timeout > 0:
        raise HeadwiseError(f"--timeout must be positive, not {timeout}.")
    if output_path:
        validate_table_path(output_path)
        validate_writable(output_path.parent)

    from headwise.cli.grading import grade_submissions

    rows = []
    for row in grade_submissions(names, config, with_trial, timeout):
        uas = f"  UAS {row['uas']:.2%}" if row.get("uas") is not None else ""
        print(
            f"{row['result']:7}  {row['file']}  {row['class']}{uas}  {row['summary']}", flush=True
        )
        rows.append(row)
    if output_path:
        write_table(output_path, list(rows[0]), [list(row.values()) for row in rows])
        print(f"Wrote {output_path}")
    return any(row["result"] != "ok" for row in rows)
