"""The biaffine scorer, with content and relative position kept apart as in DeBERTa.

To the usual score of a pair, content with content, come two more: what each side's content makes
of the other's distance. A determiner can then look just to its right, whatever stands there.
The context layers' attention and the edge score both work this way.
"""

import torch
from torch import Tensor, nn

from biaffine import Biaffine
from headwise import Config, Encoder
from headwise.layers import ACTIVATIONS, SharedDropout, mlp

MAX_BUCKET = 16  # buckets on either side
EXACT_BUCKETS = 8  # of those, the ones that hold a single distance
HEAD_SIZE = 64  # of an attention head


def compute_distance_buckets(seqlen: int, device: torch.device) -> Tensor:
    """buckets[i, j] stands for j - i: exactly up to 8, and then ever more coarsely."""
    positions = torch.arange(seqlen, device=device)
    distance = positions - positions[:, None]
    length = distance.abs()
    doublings = (length / EXACT_BUCKETS).log2()
    coarse = EXACT_BUCKETS + (2.5 * doublings).ceil().clamp(0, MAX_BUCKET - EXACT_BUCKETS).long()
    return MAX_BUCKET + distance.sign() * length.minimum(coarse)  # (seqlen, seqlen)


class PositionTerms(nn.Module):
    """scores[i, j] = q[i]ᵀ K[j - i] + k[j]ᵀ Q[i - j]"""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.K = nn.Parameter(torch.zeros(*shape, 2 * MAX_BUCKET + 1))  # a key for each distance
        self.Q = nn.Parameter(torch.zeros(*shape, 2 * MAX_BUCKET + 1))  # and a query

    def forward(self, q: Tensor, k: Tensor, buckets: Tensor) -> Tensor:
        # Score each token with every distance, and then pick the distance of each pair.
        buckets = buckets.expand(*q.shape[:-1], -1)  # (..., seqlen, seqlen)
        content_to_position = (q @ self.K).gather(-1, buckets)
        position_to_content = (k @ self.Q).gather(-1, buckets).mT
        return content_to_position + position_to_content


class DisentangledAttention(nn.Module):
    def __init__(self, d: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(d, 3 * d)
        self.out = nn.Linear(d, d)
        self.position = PositionTerms(d // HEAD_SIZE, HEAD_SIZE)

    def forward(self, states: Tensor, mask: Tensor, buckets: Tensor) -> Tensor:
        qkv = self.qkv(states).unflatten(2, (3, -1, HEAD_SIZE))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (bs, heads, seqlen, HEAD_SIZE)
        scores = (q @ k.mT + self.position(q, k, buckets)) * HEAD_SIZE**-0.5
        weights = scores.masked_fill(~mask[:, None, None], -torch.inf).softmax(dim=-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))  # (bs, seqlen, d)


class ContextLayer(nn.Module):
    """A Transformer layer, with a convolution over the nearest tokens in front of it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        d = config.context_dim
        activation = ACTIVATIONS[config.transformer_activation]
        self.norms = nn.ModuleList(nn.LayerNorm(d) for _ in range(3))
        # Conv1d would do the same, but is far slower on a CPU with the features last in memory.
        convolution = nn.Conv2d(d, d, (1, 5), padding=(0, 2), groups=d)
        self.convolution = nn.Sequential(convolution, activation())
        self.attention = DisentangledAttention(d)
        self.feed_forward = nn.Sequential(nn.Linear(d, 2 * d), activation(), nn.Linear(2 * d, d))
        self.dropout = SharedDropout(config.dropout)

    def forward(self, states: Tensor, mask: Tensor, buckets: Tensor) -> Tensor:
        image = (self.norms[0](states) * mask[..., None]).mT[:, :, None]  # (bs, d, 1, seqlen)
        if image.is_cuda:  # with the features last, cuDNN would plan a kernel for each shape
            image = image.contiguous()
        states = states + self.dropout(self.convolution(image)[:, :, 0].mT)
        states = states + self.dropout(self.attention(self.norms[1](states), mask, buckets))
        return states + self.dropout(self.feed_forward(self.norms[2](states)))


class DisentangledParsingModel(nn.Module):
    token_states = "output"  # labels and tags are learned from this submodule's output

    def __init__(self, config: Config) -> None:
        super().__init__()
        d = config.context_dim
        dropout = SharedDropout(config.dropout)
        self.encoder = Encoder(config)
        self.input = nn.Sequential(dropout, nn.Linear(self.encoder.hidden_size, d))
        self.context = nn.ModuleList(ContextLayer(config) for _ in range(config.context_layers))
        self.output = nn.Sequential(nn.LayerNorm(d), dropout)
        self.head_mlp = mlp(d, config)
        self.dep_mlp = mlp(d, config)
        self.biaffine = Biaffine(config.mlp_dim)
        self.position = PositionTerms(config.mlp_dim)
        self.scale = config.mlp_dim**-0.25

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        """Score every edge: scores[b, i, k] is for head i and dependent k."""
        buckets = compute_distance_buckets(x.shape[1], x.device)
        states = self.input(self.encoder(x, attention_mask))  # (bs, seqlen, context_dim)
        for layer in self.context:
            states = layer(states, attention_mask.bool(), buckets)
        states = self.output(states)
        H_head = self.head_mlp(states) * self.scale  # (bs, seqlen, mlp_dim)
        H_dep = self.dep_mlp(states) * self.scale
        return self.biaffine(H_head, H_dep) + self.position(H_head, H_dep, buckets)
