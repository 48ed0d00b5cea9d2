"""The contract of an edge scorer: the shapes of its scores and of its token states."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from headwise.system.errors import ScorerError


@contextmanager
def capture_token_states(scorer: nn.Module) -> Iterator[list[Any]]:
    """Yield a list that receives the outputs of the submodule `scorer.token_states`."""
    submodule_name = getattr(scorer, "token_states", None)
    submodule = dict(scorer.named_modules()).get(submodule_name) if submodule_name else None
    outputs: list[Any] = []

    def record_output(module: nn.Module, inputs: tuple, output: Any) -> None:
        outputs.append(output)

    with ExitStack() as hooks:
        if submodule is not None:
            hooks.enter_context(submodule.register_forward_hook(record_output))
        yield outputs


def validate_scores(scorer: nn.Module, x: Tensor, scores: Any) -> None:
    bs, seqlen = x.shape
    if not isinstance(scores, Tensor) or scores.shape != (bs, seqlen, seqlen):
        returned = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise ScorerError(
            f"{type(scorer).__name__}.forward must return a tensor of shape (bs, seqlen, seqlen), "
            f"here {(bs, seqlen, seqlen)}, where scores[b, i, k] is for head i and dependent k. "
            f"It returned {returned}."
        )


def select_token_states(scorer: nn.Module, x: Tensor, captured: list[Any]) -> Tensor | None:
    """Return the last captured output, or None if the scorer has no `token_states`."""
    submodule_name = getattr(scorer, "token_states", None)
    if not submodule_name:
        return None
    states = captured[-1] if captured else None
    if not isinstance(states, Tensor) or states.shape[:-1] != x.shape:
        raise ScorerError(
            f"{type(scorer).__name__}.token_states is {submodule_name!r}, but must name a "
            "submodule that forward calls, and that returns a tensor of shape (bs, seqlen, d)."
        )
    return states
