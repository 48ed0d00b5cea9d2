"""The frozen layers of any family of encoders, run by transformers."""

from typing import Any

import torch
from torch import Tensor, nn

from headwise.encoder.batches import pad_ids
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import Ids

T5_FAMILIES = ("t5", "mt5")


def load_layers(pretrained: PretrainedCheckpoint, layers: int, dtype: torch.dtype) -> Any:
    from transformers import AutoModel, AutoModelForTextEncoding  # slow to import

    auto_class = AutoModelForTextEncoding if pretrained.family in T5_FAMILIES else AutoModel
    return pretrained.load_model(auto_class, layers, dtype).requires_grad_(False)


class TransformersEngine:
    def __init__(self, model: Any, device: torch.device, skip_final_norm: bool) -> None:
        self.model = model.to(device)
        self.device = device
        if skip_final_norm:
            model.encoder.final_layer_norm = nn.Identity()

    def __call__(self, sequences: list[Ids]) -> Tensor:
        """Return the concatenated states: (subwords, hidden_size)."""
        x, mask = pad_ids(sequences, 0, self.device)
        return self.model(x, mask).last_hidden_state[mask.bool()]
