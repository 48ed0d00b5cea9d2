"""Print UD's scores for a run that starts from raw text with a language's rules, as --text does.

python -m benchmarks.raw_text runs/cpu path/to/en_ewt-ud-dev.conllu en
"""

import sys
import tempfile
from pathlib import Path

from headwise.cli.evaluate import run_evaluate
from headwise.cli.parse import run_parse
from headwise.conllu import read_trees
from headwise.segmenter.gold import reconstruct_text, split_paragraphs


def main(run: str, gold: str, language: str) -> None:
    paragraphs = split_paragraphs(read_trees(Path(gold)))
    with tempfile.TemporaryDirectory() as directory:
        text = Path(directory, "raw.txt")
        text.write_text("\n\n".join(map(reconstruct_text, paragraphs)), "utf-8")
        parsed = f"{directory}/parsed.conllu"
        run_parse([run, str(text), "--text", language, "-o", parsed])
        run_evaluate([parsed, gold, "--raw"])


if __name__ == "__main__":
    main(*sys.argv[1:])
