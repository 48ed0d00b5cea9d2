"""Draw a tree as arcs over its words, in SVG."""

import re
import unicodedata
from html import escape
from typing import NamedTuple, Protocol

from headwise.trees.relations import UNKNOWN, is_wrong_label

LETTER_WIDTH = 8.5  # in pixels, like all lengths here
LEVEL_HEIGHT = 22  # between one arc and the next
TEXT_HEIGHT = 38  # of the words with their tags
DEFAULT_COLOR = "#334155"
ERROR_COLOR = "#d7191c"
UP = -1
DOWN = 1


class Tree(Protocol):
    words: list[str]
    heads: list[int | None]
    labels: list[str]
    tags: list[str]


class Style(NamedTuple):
    color: str
    is_dashed: bool


def draw_tree(tree: Tree, gold: Tree | None = None) -> str:
    """Return SVG. With `gold`, draw its arcs below the words, and mark differences on both sides.

    A wrong head is red and dashed, and a wrong label is red.
    """
    centers, width = _compute_layout(tree, gold or tree)
    shapes = []
    for x, word, tag in zip(centers, tree.words, tree.tags, strict=True):
        shapes.append(_draw_text(x, 16, word, size=14, color="black"))
        if tag != UNKNOWN:
            shapes.append(_draw_text(x, 30, tag, size=10, color=DEFAULT_COLOR))

    styles = _select_styles(tree, gold or tree)
    arcs, top = _draw_arcs(tree, centers, styles, baseline=0, direction=UP)
    shapes += arcs
    bottom = TEXT_HEIGHT
    if gold:
        arcs, bottom = _draw_arcs(gold, centers, styles, baseline=TEXT_HEIGHT, direction=DOWN)
        shapes += arcs

    height = bottom - top
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 {top} {width} {height}" style="background:white" '
        f'font-family="monospace" text-anchor="middle">{"".join(shapes)}</svg>'
    )


def _compute_layout(tree: Tree, gold: Tree) -> tuple[list[float], int]:
    """Return each word's x coordinate and the total width, allowing for tags and labels."""
    centers = []
    right = 0.0
    for k, word in enumerate(tree.words):
        annotation_width = max(map(_measure_width, [tree.tags[k], tree.labels[k], gold.labels[k]]))
        width = max(_measure_width(word), 0.8 * annotation_width) + 16
        centers.append(right + width / 2)
        right += width
    return centers, round(right)


def _select_styles(tree: Tree, gold: Tree) -> list[Style]:
    has_labels = set(tree.labels) != {UNKNOWN}
    styles = []
    for k, gold_head in enumerate(gold.heads):
        wrong_head = gold_head is not None and tree.heads[k] != gold_head
        wrong_label = has_labels and is_wrong_label(gold.labels[k], tree.labels[k])
        styles.append(
            Style(ERROR_COLOR if wrong_head or wrong_label else DEFAULT_COLOR, is_dashed=wrong_head)
        )
    return styles


def _draw_arcs(
    tree: Tree, centers: list[float], styles: list[Style], baseline: int, direction: int
) -> tuple[list[str], int]:
    """Return the SVG elements of the arcs, and the y coordinate of their outer edge."""
    shapes = []
    levels = _compute_levels(tree)
    for k, level in levels.items():
        head = tree.heads[k]
        color, is_dashed = styles[k]
        end = centers[k]
        bar_y = baseline + direction * LEVEL_HEIGHT * level
        if head:
            start = centers[head - 1] + (6 if k >= head else -6)  # avoids the head's own arrow
            path = f"M{start:.0f} {baseline}V{bar_y}H{end:.0f}"
        else:
            start = end
            path = f"M{end:.0f} {bar_y}"
        path += f"V{baseline + direction * 6}"
        dashes = ' stroke-dasharray="4 2"' if is_dashed else ""
        arrow = f"M{end:.0f} {baseline}l-3 {direction * 7}h6z"
        label = tree.labels[k].strip(UNKNOWN)
        shapes.append(f'<path d="{path}" fill="none" stroke="{color}"{dashes}/>')
        shapes.append(f'<path d="{arrow}" fill="{color}"/>')
        shapes.append(_draw_text((start + end) / 2, bar_y + 3 + direction * 7, label, 11, color))
    extent = LEVEL_HEIGHT * max(levels.values(), default=0) + 16
    return shapes, baseline + direction * extent


def _compute_levels(tree: Tree) -> dict[int, int]:
    """Return the level of each word's arc, which is above all shorter arcs that it overlaps."""
    spans = {k: sorted([head - 1, k]) for k, head in enumerate(tree.heads) if head}
    max_levels = [0] * len(tree.words)  # over the gap after each word
    levels = {}
    for k in sorted(spans, key=lambda k: spans[k][1] - spans[k][0]):
        left, right = spans[k]
        levels[k] = max(max_levels[left:right], default=0) + 1
        max_levels[left:right] = [levels[k]] * (right - left)
    for k, head in enumerate(tree.heads):
        if head == 0:
            levels[k] = max(max_levels) + 1
    return levels


def _draw_text(x: float, y: float, text: str, size: int, color: str) -> str:
    text = re.sub("[\0-\x1f\ufffe\uffff]", " ", text)  # invalid in XML
    return f'<text x="{x:.0f}" y="{y}" font-size="{size}" fill="{color}">{escape(text)}</text>'


def _measure_width(text: str) -> float:
    cells = [2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text]
    return LETTER_WIDTH * sum(cells)
