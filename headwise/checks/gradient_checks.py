"""Checks of which parameters affect a scorer's output."""

from typing import Any

import torch
from torch import Tensor, nn

from headwise.checks.diagnostics import Diagnostic, complete_check
from headwise.encoder.batches import IGNORE, Batch
from headwise.model.parser_model import ParserModel
from headwise.serialization.weights import is_transformers_module

MAX_SCORE = 1e6  # no usual initialization comes close; a score below -MAX_SCORE is a mask


def check_gradients(parser: ParserModel, batch: Batch) -> list[Diagnostic]:
    scorer = parser.scorer
    parameters = {name: p for name, p in get_own_parameters(scorer).items() if p.requires_grad}
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):  # for RNNs in eval
        edges, states = parser(batch)
        leaves = _find_leaf_tensors(edges)
        if unregistered := leaves - set(scorer.parameters()):
            return [Diagnostic("tensors", "fatal", _describe_unregistered(unregistered))]
        if not leaves:
            message = (
                f"{type(scorer).__name__} has nothing to train: its scores depend on no parameter "
                "with requires_grad=True. Use no_grad() or detach() on the encoder only."
            )
            return [Diagnostic("gradients", "fatal", message)]
        used = leaves | _find_leaf_tensors(states)
        edge_parameters = {name: p for name, p in parameters.items() if p in leaves}
        idle_names = _find_idle_weights(edges, batch, edge_parameters)

    faults = []
    if unused := [name for name, parameter in parameters.items() if parameter not in used]:
        message = (
            f"no gradient reaches {', '.join(unused)}. Use it in forward, without detach(), .data "
            "or no_grad(); or remove it."
        )
        faults.append(Diagnostic("gradients", "fault", message))
    hints = []
    for name in idle_names:
        message = (
            f"{name} adds the same value to all heads of a word, so it cannot change the choice. "
            "A term for the head goes along dimension 1, as in prior[:, :, None]."
        )
        hints.append(Diagnostic("idle weights", "hint", message))
    return complete_check("gradients", faults) + complete_check("idle weights", hints)


def get_own_parameters(scorer: nn.Module) -> dict[str, nn.Parameter]:
    """Exclude the parameters of transformers modules, some of which are never used."""
    modules = filter(is_transformers_module, scorer.modules())
    excluded = {parameter for module in modules for parameter in module.parameters()}
    return {name: p for name, p in scorer.named_parameters() if p not in excluded}


def _find_leaf_tensors(output: Tensor | None) -> set[Tensor]:
    """Return the leaves of the autograd graph of `output`."""
    leaves = set()
    visited = set()
    stack: list[Any] = [] if output is None else [output.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in visited:
            visited.add(node)
            stack += [input_node for input_node, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(node.variable)
    return leaves


def _find_idle_weights(
    edges: Tensor, batch: Batch, parameters: dict[str, nn.Parameter]
) -> list[str]:
    """Return the weights that affect the scores, but not the differences between a word's heads."""
    weights = {name: p for name, p in parameters.items() if p.numel() > 1 and "bias" not in name}
    if not weights:
        return []
    is_valid = (edges > -MAX_SCORE) & (batch.heads != IGNORE)[:, None]
    direction = torch.rand(edges.shape).to(edges) * is_valid
    means = direction.sum(dim=1, keepdim=True) / is_valid.sum(dim=1, keepdim=True).clamp(min=1)
    centered_direction = (direction - means) * is_valid

    tensors = list(weights.values())
    gradients = torch.autograd.grad(edges, tensors, direction, retain_graph=True)
    centered_gradients = torch.autograd.grad(edges, tensors, centered_direction)
    triples = zip(weights, gradients, centered_gradients, strict=True)
    return [name for name, total, centered in triples if centered.norm() < 1e-5 * total.norm()]


def _describe_unregistered(tensors: set[Tensor]) -> str:
    shapes = ", ".join(sorted(str(tuple(tensor.shape)) for tensor in tensors)[:4])
    return (
        f"forward uses weights of shape {shapes} that are not among the model's parameters, so "
        "they are not trained or saved. Create layers in __init__, keep them in attributes or an "
        "nn.ModuleList, and apply any scaling or .to() inside nn.Parameter(...), not after it."
    )
