"""The biaffine edge scorer of Dozat and Manning (2017), over XLM-R."""

import torch
from torch import Tensor, nn

from headwise import Config, Encoder
from headwise.layers import SharedDropout, mlp

SHORT_RUN_SIZE = 20_000  # training sentences times epochs


class Biaffine(nn.Module):
    """scores[b, i, j] = H_head[b, i]ᵀ U1 H_dep[b, j] + H_head[b, i]ᵀ u2"""

    def __init__(self, d: int) -> None:
        super().__init__()
        # From zero, all heads start out equally likely. The MLPs below break the symmetry.
        self.U1 = nn.Parameter(torch.zeros(d, d))
        self.u2 = nn.Parameter(torch.zeros(d))

    def forward(self, H_head: Tensor, H_dep: Tensor) -> Tensor:
        d = len(self.u2)
        assert H_head.shape[2:] == (d,), f"H_head must be (bs, seqlen, {d}), not {H_head.shape}"
        assert H_dep.shape == H_head.shape, f"H_dep must be {H_head.shape} too, not {H_dep.shape}"

        # How well does head i suit dependent j?
        pairs = torch.einsum("bid,bjd->bij", H_head @ self.U1, H_dep)  # (bs, seqlen, seqlen)
        # How likely is i to be a head at all?
        prior = H_head @ self.u2  # (bs, seqlen)
        return pairs + prior[:, :, None]  # the same for every j, so it is broadcast along dim 2


class BiaffineParsingModel(nn.Module):
    token_states = "encoder"  # labels and tags are learned from this submodule's output

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.encoder = Encoder(config)
        self.dropout = SharedDropout(config.dropout)
        self.head_mlp = mlp(self.encoder.hidden_size, config)
        self.dep_mlp = mlp(self.encoder.hidden_size, config)
        self.biaffine = Biaffine(config.mlp_dim)
        self.scale = config.mlp_dim**-0.25  # on both sides, this is attention's 1 / √d

    def before_training(self, sentences: int, epochs: int) -> None:
        """The MLPs learn only through U1, so from zero they are slow to start.

        A long run has time for that, and ends better for it. A short one needs a large U1 at once.
        """
        is_new = not self.biaffine.U1.any()
        if is_new and sentences * epochs <= SHORT_RUN_SIZE:
            nn.init.xavier_uniform_(self.biaffine.U1, gain=10)

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        """Score every edge: scores[b, i, k] is for head i and dependent k."""
        states = self.dropout(self.encoder(x, attention_mask))  # (bs, seqlen, hidden)
        H_head = self.head_mlp(states) * self.scale  # (bs, seqlen, d)
        H_dep = self.dep_mlp(states) * self.scale  # (bs, seqlen, d)
        return self.biaffine(H_head, H_dep)  # (bs, seqlen, seqlen)
