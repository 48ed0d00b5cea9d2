"""Train a dependency parser with the settings in config.yml.

python main.py
python main.py --architecture mlp --epochs 3    # every key is also a flag
python main.py --resume runs/some-run
torchrun --nproc_per_node 2 main.py             # on two GPUs
"""

from headwise.cli.flags import read_config
from headwise.cli.process import command


def main() -> None:
    config = read_config()

    # PyTorch takes seconds to import, so the config is validated first.
    import torch

    from headwise import Config
    from headwise.architectures import build_model
    from min_train import train
    from train_ensemble import train_ensemble

    def create_model(config: Config) -> torch.nn.Module:
        torch.manual_seed(config.seed)
        return build_model(config)  # or any nn.Module of your own: see docs/edge-scorer.md

    if config.more_encoders:
        train_ensemble(config, create_model)
    else:
        train(config, config.treebank, create_model(config))  # loads the treebank, and trains


if __name__ == "__main__":
    with command():
        main()
