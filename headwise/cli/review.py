"""headwise review"""

import json
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from headwise.cli.inputs import validate_output_path
from headwise.cli.loading import create_run_arg_parser, load_parser
from headwise.system.errors import HeadwiseError
from headwise.system.files import open_output, validate_writable

if TYPE_CHECKING:
    from headwise.review import ReviewItem, SentenceReview

DEFAULT_LIMIT = 100


def run_review(argv: list[str]) -> None:
    description = "List a file's heads, labels and tags, from the least probable up."
    arg_parser = create_run_arg_parser("review", description)
    add_argument = arg_parser.add_argument
    add_argument("run", metavar="RUN", help="a run's directory, or its id on the Hub")
    add_argument("file", type=Path, metavar="FILE", help="annotated CoNLL-U")
    add_argument("--json", action="store_true", help="print one JSON object per value")
    add_argument("-o", "--output", type=Path, metavar="PAGE", help="also write an HTML page")
    add_argument("--limit", type=int, metavar="N", help=f"default: {DEFAULT_LIMIT}; all in JSON")
    add_argument("--language", metavar="CODE", help="such as de; default: found for each sentence")
    args = arg_parser.parse_intermixed_args(argv)
    if args.limit is not None and args.limit < 1:
        arg_parser.error(f"--limit must be positive, not {args.limit}")
    validate_output_path(args.output, [args.file])
    if args.output:
        validate_writable(args.output.parent)

    from headwise.conllu import read_conllu
    from headwise.review import describe_unusual_values, rank_items, review_sentences

    sentences = read_conllu(args.file, check_trees=False)
    with redirect_stdout(sys.stderr):  # a scorer may print
        parser = load_parser(args, args.run)
        sentences = list(parser.set_language(sentences, args.language))
        ranked = rank_items(review_sentences(parser, sentences))
    if not ranked:
        raise HeadwiseError(f"{args.file} has no heads, labels or tags to review.")
    notes = describe_unusual_values(parser, sentences)
    top_items = ranked[: args.limit or DEFAULT_LIMIT]
    if args.output:
        _write_page(args.output, f"Review of {args.file.name}", top_items, notes)

    with open_output(None) as file:
        if args.json:
            for _, item in ranked[: args.limit]:
                print(json.dumps(item._asdict(), ensure_ascii=False), file=file)
        else:
            file.writelines(_format_item(review, item) for review, item in top_items)
    for note in notes:
        print(note, file=sys.stderr)


def _format_item(review: "SentenceReview", item: "ReviewItem") -> str:
    value = review.describe_value(item.column, item.value)
    suggestion = review.describe_value(item.column, item.suggestion)
    change = value if value == suggestion else f"{value} -> {suggestion}"
    return (
        f"{item.probability:7.2%}  {item.sent_id}  {item.id} {item.form}  {item.column}: {change}\n"
    )


def _write_page(
    path: Path, title: str, ranked: list[tuple["SentenceReview", "ReviewItem"]], notes: list[str]
) -> None:
    from headwise.evaluation.templates import render_page

    reviews = {id(review): review for review, _ in ranked}
    items = defaultdict(list)
    for review, item in ranked:
        items[id(review)].append(item)
    groups = [(review, items[key]) for key, review in reviews.items()]
    with open_output(path) as file:
        values = {"title": title, "notes": notes, "groups": groups, "item_count": len(ranked)}
        file.write(render_page("review.html", **values))
