"""headwise parse"""

import sys
from argparse import Namespace
from pathlib import Path

from headwise.cli.inputs import find_input_paths, is_same_file, validate_output_path
from headwise.cli.loading import create_run_arg_parser, parse_path_argument
from headwise.system.errors import HeadwiseError
from headwise.system.reading import TextFile
from headwise.system.tables import is_table_path


def run_parse(argv: list[str]) -> None:
    args = _parse_arguments(argv)

    from headwise.cli.corpus import parse_corpus
    from headwise.cli.file_parser import FileParser

    file_parser = FileParser(args)
    if args.output_dir:
        parse_corpus(file_parser, args.files, args.output_dir)
        return

    paths = find_input_paths(args.files, file_parser.input_suffix)
    output_path = parse_path_argument(args.output)
    is_in_place = len(paths) == 1 and is_same_file(paths[0], output_path)
    if not is_in_place or not output_path or args.is_text or is_table_path(output_path):
        validate_output_path(output_path, paths)
    elif not args.keep:
        _validate_no_trees(output_path)
    counts = file_parser.parse_files(paths, output_path)
    if counts.kept or counts.replaced:
        print(counts, file=sys.stderr)


def _parse_arguments(argv: list[str]) -> Namespace:
    arg_parser = create_run_arg_parser("parse", "Parse CoNLL-U or text, and write CoNLL-U.")
    add_argument = arg_parser.add_argument
    add_argument("run", metavar="RUN", help="multilingual, a run's directory, or its id on the Hub")
    add_argument("files", nargs="*", metavar="FILE", help="or a directory; default: standard input")
    add_argument("-o", "--output", metavar="FILE", help="CoNLL-U, or a .csv, .tsv or .xlsx table")
    add_argument("--output_dir", type=Path, metavar="DIRECTORY", help="write a file for each input")
    add_argument("--raw", action="store_true", help="raw text, for the run's segmenter")
    add_argument("--lines", action="store_true", help="one sentence per line")
    add_argument("--text", metavar="LANGUAGE", help="raw text, split by a language's rules")
    add_argument("--language", metavar="CODE", help="such as de; default: found for each sentence")
    keep_help = "all, none, or some of heads,labels,upos,xpos,feats,lemmas; default: the last four"
    add_argument("--keep", metavar="COLUMNS", help=keep_help)
    add_argument("--offsets", action="store_true", help="add TokenRange to MISC")
    add_argument("--confidence", action="store_true", help="add HeadProb to MISC")
    add_argument("--ensemble", action="append", default=[], metavar="RUN", help="one more run")
    add_argument("--processes", type=int, metavar="N", help="default: one per core, on long input")
    args = arg_parser.parse_intermixed_args(argv)
    if args.text and (args.raw or args.lines):
        arg_parser.error("--text cannot be combined with --raw or --lines")
    args.is_text = args.raw or args.lines or args.text
    if args.offsets and not args.is_text:
        arg_parser.error("--offsets needs text as input: --raw, --lines or --text")
    if args.output_dir and (args.output or not args.files or "-" in args.files):
        arg_parser.error("--output_dir needs files or directories as input, and no -o")
    return args


def _validate_no_trees(path: Path) -> None:
    from headwise.conllu import read_sentences

    for sentence in read_sentences(TextFile(path)):
        if sentence.has_heads() or set(sentence.labels + sentence.deps) - {"_"}:
            raise HeadwiseError(
                f"{sentence.source_location}: parsing in place would overwrite the known trees. "
                "Name another file with -o, or say which columns stay: --keep all, or --keep none."
            )
