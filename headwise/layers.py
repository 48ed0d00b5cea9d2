"""Small layers that the models share."""

import torch
from torch import Tensor, nn

from headwise.config import Config

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}


class SharedDropout(nn.Dropout):
    """Dropout with one mask per sentence, which needs far fewer random numbers."""

    def forward(self, states: Tensor) -> Tensor:
        if not self.training:
            return states
        return states * super().forward(torch.ones_like(states[:, :1]))  # the mask is (bs, 1, d)


def mlp(width: int, config: Config, dropout: type[nn.Dropout] = SharedDropout) -> nn.Sequential:
    """Return an MLP from (..., width) to (..., config.mlp_dim).

    It has `config.mlp_layers` blocks of a linear layer, the activation and `dropout`.
    """
    layers = nn.Sequential()
    for input_width in [width] + [config.mlp_dim] * (config.mlp_layers - 1):
        layers.append(nn.Linear(input_width, config.mlp_dim))
        layers.append(ACTIVATIONS[config.transformer_activation]())
        layers.append(dropout(config.dropout))
    return layers
