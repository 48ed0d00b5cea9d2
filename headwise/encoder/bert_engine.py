"""An inference implementation of the layers of BERT, RoBERTa and XLM-R.

transformers gives the same result, but takes seconds to import, and also computes the padding.
Here the sequences are concatenated, and only attention uses their boundaries.
"""

from itertools import groupby
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import Ids
from headwise.system.device import copy_to_device, round_shape

BERT_FAMILIES = ("xlm-roberta", "roberta", "camembert", "bert")
REQUIRED_SETTINGS = ("num_attention_heads", "layer_norm_eps", "pad_token_id")
EMBEDDING_TABLES = ("word_embeddings", "position_embeddings", "token_type_embeddings")
LAYER_MODULES = (
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)


# By revision. A parser and its segmenter have an engine each, and need only one mapping.
_word_tables: WeakValueDictionary[str, Tensor] = WeakValueDictionary()


def is_plain_bert(pretrained: PretrainedCheckpoint) -> bool:
    return (
        pretrained.family in BERT_FAMILIES
        and all(key in pretrained.config for key in REQUIRED_SETTINGS)
        and pretrained.config.get("hidden_act") == "gelu"
        and not pretrained.config.get("is_decoder")
    )


class AttentionGroup:
    """Adjacent sequences of the concatenation, which attend as one batch."""

    def __init__(self, start: int, lengths: list[int], device: torch.device) -> None:
        self.rows = slice(start, start + sum(lengths))
        self.shape = (len(lengths), max(lengths))
        self.mask = None  # for sequences of equal length, which need no padding
        if min(lengths) < max(lengths):
            mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
            self.mask = copy_to_device(torch.from_numpy(mask), device)[:, None, None]
            self.pad_indices = copy_to_device(torch.from_numpy(mask.cumsum() - 1), device)
            self.unpad_indices = copy_to_device(torch.from_numpy(np.flatnonzero(mask)), device)

    def attend(self, qkv: list[Tensor], head_count: int) -> Tensor:
        """From the whole concatenation's queries, keys and values, return this group's rows."""
        qkv = [x[self.rows] for x in qkv]
        if self.mask is not None:
            qkv = [x.index_select(0, self.pad_indices) for x in qkv]
        q, k, v = (x.view(*self.shape, head_count, -1).transpose(1, 2) for x in qkv)
        output = F.scaled_dot_product_attention(q, k, v, self.mask)  # (count, heads, length, size)
        output = output.transpose(1, 2).flatten(2).flatten(0, 1)
        return output if self.mask is None else output.index_select(0, self.unpad_indices)


class BertEngine:
    def __init__(
        self,
        pretrained: PretrainedCheckpoint,
        layers: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.layers = layers
        self.dtype = dtype
        self.device = device
        # Padding is what costs time on a CPU, and the number of groups on a GPU.
        self.get_group_key = int if device.type == "cpu" else int.bit_length
        self.head_count = pretrained.config["num_attention_heads"]
        self.epsilon = pretrained.config["layer_norm_eps"]
        self.first_position = pretrained.first_position

        table_names = [f"embeddings.{table}.weight" for table in EMBEDDING_TABLES]
        parts = [f"encoder.layer.{i}.{part}" for i in range(layers) for part in LAYER_MODULES]
        parts.append("embeddings.LayerNorm")
        parameter_names = [f"{part}.{kind}" for part in parts for kind in ("weight", "bias")]
        checkpoint = _read_weights(pretrained)
        required_names = table_names + parameter_names
        pretrained.validate_no_missing([name for name in required_names if name not in checkpoint])
        self.weights = {name: checkpoint[name].to(device, dtype) for name in parameter_names}
        # The embedding tables stay memory-mapped, so only the rows in use are read. The file is
        # mapped again, because the first mapping keeps the pages of the layers' weights resident.
        checkpoint = _read_weights(pretrained)
        words, self.positions, self.types = (checkpoint[name] for name in table_names)
        self.words = _word_tables.setdefault(pretrained.revision, words)

    def __call__(self, sequences: list[Ids]) -> Tensor:
        """Return the concatenated states: (subwords, hidden_size). Sorted input is faster."""
        groups = []
        total = 0
        for _, lengths in groupby(map(len, sequences), self.get_group_key):
            groups.append(AttentionGroup(total, list(lengths), self.device))
            total = groups[-1].rows.stop
        padding = round_shape(total, self.dtype, self.device) - total
        states = self._embed_ids(sequences)
        if padding:
            states = F.pad(states, (0, 0, 0, padding))
        for i in range(self.layers):
            layer = f"encoder.layer.{i}"
            attended = self._apply_attention(states, groups, f"{layer}.attention.self")
            states += self._apply_linear(attended, f"{layer}.attention.output.dense")
            states = self._apply_norm(states, f"{layer}.attention.output.LayerNorm")
            hidden = F.gelu(self._apply_linear(states, f"{layer}.intermediate.dense"))
            states += self._apply_linear(hidden, f"{layer}.output.dense")
            states = self._apply_norm(states, f"{layer}.output.LayerNorm")
        return states[:total]

    def _embed_ids(self, sequences: list[Ids]) -> Tensor:
        ids = torch.tensor([i for sentence in sequences for i in sentence])
        positions = torch.tensor([k for sentence in sequences for k in range(len(sentence))])
        states = F.embedding(ids, self.words).float()
        states += self.types[0]
        states += F.embedding(positions + self.first_position, self.positions)
        return self._apply_norm(
            copy_to_device(states, self.device).to(self.dtype), "embeddings.LayerNorm"
        )

    def _apply_attention(self, states: Tensor, groups: list[AttentionGroup], name: str) -> Tensor:
        qkv = [self._apply_linear(states, f"{name}.{part}") for part in ("query", "key", "value")]
        attended = torch.zeros_like(states)
        for group in groups:
            attended[group.rows] = group.attend(qkv, self.head_count)
        return attended

    def _apply_linear(self, states: Tensor, name: str) -> Tensor:
        return F.linear(states, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def _apply_norm(self, states: Tensor, name: str) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        bias = self.weights[f"{name}.bias"]
        return F.layer_norm(states, weight.shape, weight, bias, self.epsilon)


def _read_weights(pretrained: PretrainedCheckpoint) -> dict[str, Tensor]:
    return {_normalize_name(name): tensor for name, tensor in pretrained.read_weights().items()}


def _normalize_name(name: str) -> str:
    """Checkpoints differ in their prefix, and old ones in the names of a norm's weights."""
    name = name.removeprefix("roberta.").removeprefix("bert.")
    return name.replace(".gamma", ".weight").replace(".beta", ".bias")
