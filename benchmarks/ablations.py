"""The disentangled scorer with a part taken away. To train one:

python main.py --config configs/cpu.yml --architecture benchmarks/ablations.py:NoConvolution
"""

from disentangled import DisentangledParsingModel
from headwise import Config


class NoPositionInEdges(DisentangledParsingModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.position.requires_grad_(False)  # the terms start at zero, and so they stay


class NoPositionInAttention(DisentangledParsingModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for layer in self.context:
            layer.attention.position.requires_grad_(False)


class NoConvolution(DisentangledParsingModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for layer in self.context:
            for parameter in layer.convolution.requires_grad_(False).parameters():
                parameter.zero_()
