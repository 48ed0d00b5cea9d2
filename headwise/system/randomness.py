"""Seed and fork the random number generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from headwise.system import distributed


def seed_epoch(seed: int, epoch: int) -> None:
    """Seed every generator that a model might use, so that a resumed run draws the same numbers.

    The main process does not reseed PyTorch's CPU generator, whose state is in the checkpoint.
    """
    sequence = np.random.SeedSequence([seed, epoch, distributed.get_rank()])
    epoch_seed = int(sequence.generate_state(1)[0])
    random.seed(epoch_seed)
    np.random.seed(epoch_seed)
    with torch.random.fork_rng(devices=[], enabled=distributed.is_main_process()):
        torch.manual_seed(epoch_seed)


@contextmanager
def fork_rng(seed: int = 0) -> Iterator[None]:
    """Seed PyTorch's CPU generator inside the block, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
