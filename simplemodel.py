"""The baseline: one MLP over XLM-R, and the dot product of every pair of tokens."""

import torch
from torch import Tensor, nn

from headwise import Config, Encoder
from headwise.layers import mlp


class MlpParsingModel(nn.Module):
    token_states = "encoder"  # labels and tags are learned from this submodule's output

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.mlp_dim = config.mlp_dim
        self.encoder = Encoder(config)
        self.mlp = nn.Sequential(
            *mlp(self.encoder.hidden_size, config, nn.Dropout),  # Linear, activation, dropout
            nn.Linear(config.mlp_dim, config.mlp_dim),
        )
        self.scale = config.mlp_dim**-0.5  # as in attention: long vectors, but a soft softmax

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        """Score every edge: scores[b, i, k] is for head i and dependent k.

        An edge and its reverse get the same score, which is this model's weakness.
        """
        bs, seqlen = x.shape
        assert attention_mask.shape == (bs, seqlen)

        states = self.encoder(x, attention_mask)
        assert states.shape == (bs, seqlen, self.encoder.hidden_size)

        H = self.mlp(states)
        assert H.shape == (bs, seqlen, self.mlp_dim)

        scores = torch.einsum("bid,bkd->bik", H, H) * self.scale
        assert scores.shape == (bs, seqlen, seqlen)
        return scores
