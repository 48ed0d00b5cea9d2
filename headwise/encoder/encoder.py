"""Encoder: cached frozen layers, followed by any fine-tuned layers."""

import torch
from torch import Tensor, nn

from headwise.config import Config
from headwise.encoder.batches import pad_ids, split_by_subwords, unpad_ids
from headwise.encoder.feature_store import SUBWORDS_PER_BATCH, FeatureStore
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import Ids
from headwise.encoder.transformers_engine import T5_FAMILIES
from headwise.encoder.tuned import TUNABLE_FAMILIES, TunedLayers
from headwise.system.device import resolve_device
from headwise.system.errors import HeadwiseError
from headwise.system.precision import resolve_precision

TARGET_STD = 0.3  # of each standardized feature; 1 trains worse
SAMPLE_SIZE = 45_000  # subwords, from which the mean and the std are estimated
INT8_FAMILIES = ("xlm-roberta", "roberta", "bert")  # those tested with CTranslate2


class Encoder(nn.Module):
    """The first `config.encoder_layers` layers of the pretrained model `config.encoder`.

    `hidden_size` is the width of its output, and `layers` is the number of layers in use.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.pretrained = PretrainedCheckpoint(config.encoder)
        self.hidden_size = self.pretrained.hidden_size
        self.layers = resolve_layer_count(config, self.pretrained)
        self.finetune_layers = config.finetune_layers
        precision = resolve_precision(config.precision, resolve_device(config.cuda_device)).name
        self._validate_settings(precision)

        frozen_layers = self.layers - self.finetune_layers
        has_tuned_layers = self.finetune_layers > 0
        self.feature_store = None
        if frozen_layers or not has_tuned_layers:  # with 0 layers, it returns the embeddings
            self.feature_store = FeatureStore(
                self.pretrained, frozen_layers, precision, has_tuned_layers
            )
        self.tuned_layers = None
        if has_tuned_layers:
            self.tuned_layers = TunedLayers(self.pretrained, frozen_layers, self.layers)
            self.tuned = self.tuned_layers.layers  # a submodule, so they are trained and saved
        self.register_buffer("mean", torch.zeros(self.hidden_size))
        self.register_buffer("scale", torch.ones(self.hidden_size))

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        """Encode the subword ids `x`. It and `attention_mask` are (bs, seqlen).

        Return the standardized states, (bs, seqlen, hidden_size), which are zero at the padding.
        """
        mask = attention_mask.bool()
        states = None
        if self.feature_store:
            sequences = unpad_ids(x, attention_mask)
            features = self.feature_store.get_features(sequences, self.mean.device)
            rows = (mask.flatten().cumsum(dim=0) - 1).clamp(min=0)  # padding repeats a neighbor
            states = features.index_select(0, rows).unflatten(0, x.shape).to(self.mean)
        if self.tuned_layers:
            states = self.tuned_layers(x, attention_mask, states).float().clone()
        assert states is not None
        states -= self.mean
        states *= self.scale
        if torch.is_autocast_enabled(x.device.type):  # otherwise each consumer would cast them
            states = states.to(torch.get_autocast_dtype(x.device.type))
        states *= mask[..., None]
        return states

    @torch.no_grad()
    def fit_standardization(self, sequences: list[Ids]) -> None:
        """Estimate `mean` and `scale` on a sample of `sequences`, unless they are already set."""
        if self.mean.any():
            return
        self.eval()
        stride = 1 + sum(map(len, sequences)) // SAMPLE_SIZE
        sample = sorted(sequences[::stride], key=len)
        parts = []
        for batch in split_by_subwords(sample, SUBWORDS_PER_BATCH):
            x, mask = pad_ids(batch, 0, self.mean.device)
            parts.append(self(x, mask)[mask.bool()])
        states = torch.cat(parts)
        self.mean.copy_(states.mean(dim=0))
        self.scale.copy_(TARGET_STD / states.std(dim=0).clamp(min=1e-3))

    def _validate_settings(self, precision: str) -> None:
        family = self.pretrained.family
        if self.layers > self.pretrained.layer_count:  # transformers would add random layers
            raise HeadwiseError(
                f"encoder_layers is {self.layers}, but {self.pretrained.name} has "
                f"{self.pretrained.layer_count} layers."
            )
        position_type = self.pretrained.config.get("position_embedding_type") or "absolute"
        if position_type.startswith("relative_key"):  # transformers would ignore it
            raise HeadwiseError(
                f"the encoder {self.pretrained.name} has position_embedding_type={position_type}, "
                "which transformers 5 does not implement. Choose another encoder."
            )
        if self.finetune_layers > self.layers:
            raise HeadwiseError(
                f"finetune_layers is {self.finetune_layers}, but encoder_layers is {self.layers}."
            )
        if self.finetune_layers and family not in TUNABLE_FAMILIES:
            raise HeadwiseError(
                f"finetune_layers must be 0 for {family}, not {self.finetune_layers}. "
                f"Fine-tuning supports {', '.join(TUNABLE_FAMILIES)}."
            )
        if precision == "int8" and family not in INT8_FAMILIES:
            raise HeadwiseError(
                f"precision cannot be int8 for {family}, only for {', '.join(INT8_FAMILIES)}."
            )
        if precision == "int8" and self.pretrained.first_position == 1:
            raise HeadwiseError(
                f"precision cannot be int8 for {self.pretrained.name}: CTranslate2 shifts the "
                "positions of a RoBERTa with pad_token_id=0. Use auto or fp32."
            )
        if precision == "fp16" and family in T5_FAMILIES:
            raise HeadwiseError(
                "precision cannot be fp16, in which T5 overflows. Use bf16 or fp32."
            )


def resolve_layer_count(config: Config, pretrained: PretrainedCheckpoint) -> int:
    """The default is two-thirds, because the top third encodes less syntax than the middle."""
    if config.encoder_layers is None:
        return round(pretrained.layer_count * 2 / 3)
    return config.encoder_layers


def share_feature_stores(encoders: list[Encoder]) -> None:
    """Give encoders with identical frozen layers one store, and so one forward pass."""
    stores: dict[str, FeatureStore] = {}
    for encoder in encoders:
        if store := encoder.feature_store:
            encoder.feature_store = stores.setdefault(store.name, store)
