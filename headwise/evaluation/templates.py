"""Render the HTML pages, which share one style and escape all text."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from headwise.trees.drawing import draw_tree
from headwise.trees.sentence import Sentence


def _draw_markup(tree: Sentence, gold: Sentence | None = None) -> Markup:
    return Markup(draw_tree(tree, gold))  # which escapes the words itself


ENVIRONMENT = Environment(
    loader=PackageLoader("headwise", "templates"), autoescape=True, undefined=StrictUndefined
)


def render_page(name: str, **values: Any) -> str:
    return ENVIRONMENT.get_template(name).render(draw=_draw_markup, **values)
