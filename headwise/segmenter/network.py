"""The network that predicts the boundary type after each character."""

import unicodedata
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headwise.config import Config
from headwise.encoder.batches import pad_ids, pad_rows
from headwise.encoder.encoder import Encoder
from headwise.encoder.tokenizer import Ids, SubwordTokenizer
from headwise.layers import SharedDropout
from headwise.segmenter.characters import Characters
from headwise.system.device import round_shape
from headwise.system.precision import autocast

DILATIONS = (1, 2, 4, 8)
DROPOUT = 0.15
CODE_POINT_BUCKETS = 4096
CATEGORIES = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Cf Co Cn"


class TaggerInput(NamedTuple):
    """One window of text. Each array has one value per character."""

    ids: Ids
    subword_indices: np.ndarray  # into `ids`, of the subword in which the character ends
    code_points: np.ndarray
    classes: np.ndarray  # combines the Unicode category, space_after, and whether a subword ends


def make_inputs(windows: list[Characters], tokenizer: SubwordTokenizer) -> list[TaggerInput]:
    joined = [window.join_text() for window in windows]
    encoded = tokenizer.encode_texts([text for text, _ in joined])
    inputs = []
    for window, (_, ends), (ids, subword_ends) in zip(windows, joined, encoded, strict=True):
        limits = np.array([*subword_ends, ends[-1] + 1])  # the last is for </s>
        subword_indices = np.searchsorted(limits, ends)
        ends_subword = limits[subword_indices] == ends
        categories = np.fromiter(map(_get_category_index, window.normalized), np.int64)
        classes = np.ravel_multi_index((categories, window.space_after, ends_subword), (32, 2, 2))
        code_points = np.array([ord(character[0]) for character in window.normalized])
        inputs.append(
            TaggerInput(ids, subword_indices + 1, code_points % CODE_POINT_BUCKETS, classes)
        )
    return inputs


class BoundaryTagger(nn.Module):
    def __init__(self, config: Config, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype  # of the matmuls
        self.encoder = Encoder(config)
        self.dropout = SharedDropout(DROPOUT)
        lstm_width = 2 * width // 3
        self.projection = nn.Linear(self.encoder.hidden_size, 2 * lstm_width)
        self.left_to_right = nn.LSTM(2 * lstm_width, lstm_width, batch_first=True)
        self.right_to_left = nn.LSTM(2 * lstm_width, lstm_width, batch_first=True)
        self.own_subword = nn.Linear(2 * lstm_width, width)
        self.next_subword = nn.Linear(2 * lstm_width, width)
        self.code_points = nn.Embedding(CODE_POINT_BUCKETS, width)
        self.kinds = nn.Embedding(32 * 2 * 2, width)  # of TaggerInput.classes
        nn.init.zeros_(self.code_points.weight)  # so that an unseen character adds no noise
        nn.init.normal_(self.kinds.weight, std=0.3)
        self.convolutions = nn.ModuleList(Convolution(width, dilation) for dilation in DILATIONS)
        self.boundary = nn.Linear(width, 4)
        self.expand = nn.Linear(width, 2)

    def forward(self, batch: list[TaggerInput]) -> tuple[Tensor, Tensor]:
        """Return boundary scores, (bs, characters, 4), and expand scores, (bs, characters, 2)."""
        device = self.boundary.weight.device
        length = round_shape(max(len(item.classes) for item in batch), self.dtype, device)
        subword_indices = pad_rows([item.subword_indices for item in batch], 0, device, length)
        code_points = pad_rows([item.code_points for item in batch], 0, device, length)
        classes = pad_rows([item.classes for item in batch], 0, device, length)
        seqlen = round_shape(max(len(item.ids) for item in batch), self.dtype, device)
        x, mask = pad_ids([item.ids for item in batch], 0, device, seqlen)

        with autocast(self.dtype, device):
            context = self._encode_subwords(x, mask)
            next_context = F.pad(context[:, 1:], (0, 0, 0, 1))
            subword_states = self.own_subword(context) + self.next_subword(next_context)
            states = _gather_rows(subword_states, subword_indices)  # (bs, characters, width)
            states += self.code_points(code_points) + self.kinds(classes)

            is_character = (subword_indices > 0)[..., None]
            for convolution in self.convolutions:
                states = states + self.dropout(convolution(states * is_character))
            return self.boundary(states).float(), self.expand(states).float()

    def _encode_subwords(self, x: Tensor, mask: Tensor) -> Tensor:
        """A BiLSTM in which each direction reads the padding last."""
        states = self.projection(self.dropout(self.encoder(x, mask)))
        positions = torch.arange(x.shape[1], device=x.device)
        reversed_positions = (mask.sum(dim=1, keepdim=True) - 1 - positions).clamp(min=0)
        forward_states, _ = self.left_to_right(states)
        backward_states, _ = self.right_to_left(_gather_rows(states, reversed_positions))
        backward_states = _gather_rows(backward_states, reversed_positions)
        states = torch.cat([forward_states, backward_states], dim=2)
        return self.dropout(states * mask[..., None])


class Convolution(nn.Module):
    """A dilated convolution of kernel size 3 as one matmul. Conv1d is slower on a CPU."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.linear = nn.Linear(3 * width, width)

    def forward(self, states: Tensor) -> Tensor:
        padded = F.pad(states, (0, 0, self.dilation, self.dilation))
        left = padded[:, : states.shape[1]]
        right = padded[:, 2 * self.dilation :]
        return self.linear(torch.cat([left, states, right], dim=2)).relu_()


def _gather_rows(states: Tensor, indices: Tensor) -> Tensor:
    """Map (bs, n, width) `states` and (bs, m) `indices` to (bs, m, width)."""
    bs, n, width = states.shape
    rows = indices + n * torch.arange(bs, device=indices.device)[:, None]
    return F.embedding(rows, states.reshape(bs * n, width))


@lru_cache(maxsize=50_000)
def _get_category_index(character: str) -> int:
    return CATEGORIES.find(unicodedata.category(character[0])) // 3 + 1  # 0 if it is not listed
