"""Enable mixed precision for a model whose scorer supports it."""

import torch

from headwise.encoder.batches import Batch, Example
from headwise.model.parser_model import ParserModel
from headwise.system.errors import summarize_error
from headwise.system.randomness import fork_rng


def enable_mixed_precision(
    parser: ParserModel,
    dtype: torch.dtype,
    examples: list[Example],
    batchsize: int,
    is_training: bool,
) -> str | None:
    """Set `parser.dtype`. If the scorer raises in that dtype, keep fp32 and return the error."""
    if dtype == torch.float32:
        return None
    # A scorer may fail on the dtype, as nn.Bilinear does, or on a batch whose longest sentence
    # is padded. round_shape pads every length that is not a multiple of 4.
    padded_examples = [example for example in examples if len(example.ids) % 4]
    example = (padded_examples or examples)[0]
    parser.dtype = dtype
    try:
        with fork_rng():
            _run_trial_step(parser, parser.batch([example] * min(2, batchsize)), is_training)
    except Exception as error:  # if the dtype is not the cause, it is raised again in fp32
        parser.dtype = torch.float32
        return summarize_error(error)
    return None


def _run_trial_step(parser: ParserModel, batch: Batch, is_training: bool) -> None:
    parser.eval()
    with torch.no_grad():
        parser(batch)
    if is_training:
        weights = [weight for weight in parser.parameters() if weight.requires_grad]
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN's RNNs have no backward in eval
            edges = parser(batch).edges
            torch.autograd.grad(edges, weights, torch.ones_like(edges), allow_unused=True)
