"""What the line breaks of a text say about its boundaries."""

import regex

UNSPACED = (  # a character of a script that does not separate words by spaces
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
    r"\u3001-\u303f\uff01-\uff60]"
)
SOFT_BREAK = regex.compile(rf"(?<={UNSPACED})(\r\n|\r|\n)(?={UNSPACED})")
LINE = regex.compile(r"\S([^\r\n]*\S)?")
FIRST_WORD = regex.compile(rf"{UNSPACED}|\S+")
CONTINUING_END = regex.compile(r"[,;.，、\p{Pd}\p{Ps}]$")
MIN_WIDTH = 20  # characters of an unspaced line below a heading
MAX_HEADING_RATIO = 0.9  # of the next line's length; wrapping in a proportional font is uneven


def find_soft_breaks(text: str) -> list[int]:
    """Return the offsets of the line breaks that stand for no space, as in wrapped Chinese."""
    return [match.start() for match in SOFT_BREAK.finditer(text)]


def find_heading_spans(text: str) -> list[tuple[int, int]]:
    """Return the lines that were ended on purpose, before what can start a sentence.

    Wrapping breaks a line only if the next word does not fit. The next line shows what fits.
    """
    spans = []
    lines = list(LINE.finditer(text))
    for line, next_line in zip(lines, lines[1:], strict=False):
        next_word = FIRST_WORD.match(next_line[0])[0]  # type: ignore[index]
        would_fit = len(line[0]) + 1 + len(next_word) <= MAX_HEADING_RATIO * len(next_line[0])
        is_continued = next_word[0].islower() or CONTINUING_END.search(line[0])
        if SOFT_BREAK.match(text, line.end()):  # without letter case, it takes more evidence
            is_continued = is_continued or len(next_line[0]) < max(MIN_WIDTH, 2 * len(line[0]))
        if would_fit and not is_continued:
            spans.append(line.span())
    return spans
