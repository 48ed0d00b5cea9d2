"""The fine-tuned layers, on top of the frozen ones."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.transformers_engine import T5_FAMILIES, load_layers
from headwise.encoder.windows import make_windows

BERT_FAMILIES = ("xlm-roberta", "roberta", "bert", "distilbert", "camembert", "electra")
TUNABLE_FAMILIES = (*BERT_FAMILIES, "deberta-v2", *T5_FAMILIES)  # tested with a frozen lower part
MASKED_SCORE = -10_000.0  # within the range of fp16


class TunedLayers:
    """Runs the layers in their model's own forward, which handles its masks and positions.

    This is not an nn.Module, so that only `layers` is trained and saved, without the embeddings.
    """

    def __init__(self, pretrained: PretrainedCheckpoint, first: int, stop: int) -> None:
        self.max_subwords = pretrained.max_subwords
        self.is_bert = pretrained.family in BERT_FAMILIES
        self.model = load_layers(pretrained, stop, torch.float32)
        stack = next(m for m in self.model.modules() if isinstance(m, nn.ModuleList))
        self.first_layer = stack[first]
        self.layers = nn.ModuleDict({str(i): stack[i] for i in range(first, stop)})
        self.layers.requires_grad_(True)
        # In T5 and DeBERTa the other layers depend on outputs of layer 0, so it must run.
        first_removed = 0 if self.is_bert else 1
        del stack[first_removed:first]

    def __call__(self, x: Tensor, mask: Tensor, frozen_states: Tensor | None) -> Tensor:
        """Return (bs, seqlen, hidden_size). `frozen_states` is None if no layer is frozen."""
        seqlen = x.shape[1]
        if seqlen <= self.max_subwords:
            return self._run_model(x, mask, frozen_states)
        rows = []
        for b, length in enumerate(mask.sum(dim=1).tolist()):  # one by one, without the padding
            row_states = None if frozen_states is None else frozen_states[b, None, :length]
            states = self._run_in_windows(x[b, None, :length], row_states)
            rows.append(F.pad(states, (0, 0, 0, seqlen - length)))
        return torch.cat(rows)

    def _run_in_windows(self, x: Tensor, frozen_states: Tensor | None) -> Tensor:
        parts = []
        margin = self.max_subwords // 4
        for span, core in make_windows(x.shape[1], self.max_subwords, margin):
            ids = x[:, span].clone()
            ids[:, 0] = x[:, 0]  # each window gets <s>
            ids[:, -1] = x[:, -1]  # and </s>
            window_states = None if frozen_states is None else frozen_states[:, span]
            parts.append(self._run_model(ids, torch.ones_like(ids), window_states)[:, core])
        return torch.cat(parts, dim=1)

    def _run_model(self, x: Tensor, mask: Tensor, frozen_states: Tensor | None) -> Tensor:
        if self.model.device != x.device:  # even a move that changes nothing takes milliseconds
            self.model.to(x.device)
        if self.is_bert:  # transformers would inspect a (bs, seqlen) mask, and wait for the GPU
            mask = MASKED_SCORE * (mask == 0)[:, None, None]
        if frozen_states is None:
            return self.model(x, mask).last_hidden_state

        def replace_input(layer: nn.Module, inputs: tuple) -> tuple:
            return (frozen_states, *inputs[1:])

        with self.first_layer.register_forward_pre_hook(replace_input):
            return self.model(x, mask).last_hidden_state
