"""Train or time one peer with XLM-R base. speed.py runs this in the peers' own environment.

python peers.py supar|hopsparser MODEL train TRAIN.conllu DEV.conllu
python peers.py supar|hopsparser MODEL time INPUT.conllu OUTPUT.conllu WORDS...
"""

import json
import os
import sys
from itertools import count
from pathlib import Path
from statistics import median
from timeit import repeat, timeit

import torch

XLMR = "FacebookAI/xlm-roberta-base"


class Supar:
    def __init__(self, model: Path) -> None:
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # the file is the one that train wrote
        import supar

        self.parser_class = supar.BiaffineDependencyParser
        self.path = str(model / "model")

    def train(self, train: str, dev: str) -> None:
        model_options = {
            "encoder": "bert",
            "bert": XLMR,
            "feat": [],
            "n_bert_layers": 4,
            "tree": True,
        }
        parser = self.parser_class.build(self.path, train=train, build=True, **model_options)
        parser.model.encoder.bert.requires_grad_(False)
        sys.modules["transformers"].AdamW = torch.optim.AdamW  # which transformers has dropped
        rates = {"lr": 2e-3, "lr_rate": 1, "warmup": 0.05, "checkpoint": False}
        parser.train(train, dev, dev, batch_size=150, epochs=1, **rates)

    def load(self) -> None:
        self.parser = self.parser_class.load(self.path)

    def parse_file(self, source: str, target: str) -> None:
        self.parser.predict(source, target, verbose=False)

    def parse_words(self, words: list[str]) -> None:
        self.parser.predict([words], verbose=False)


class Hopsparser:
    def __init__(self, model: Path) -> None:
        import hopsparser.parser

        self.module = hopsparser.parser
        self.path = model

    def train(self, train: str, dev: str) -> None:
        config = {"mlp_input": 512, "mlp_tag_hidden": 16, "mlp_arc_hidden": 512}
        config |= {"mlp_lab_hidden": 128, "encoder_dropout": 0.1, "mlp_dropout": 0.1}
        config |= {"batch_size": 8, "epochs": 1, "lr": {"base": 0.002}, "freeze": ["bert"]}
        config |= {"lexers": [{"name": "bert", "type": "bert", "model": XLMR, "layers": [8]}]}
        file = self.path.with_suffix(".yml")
        file.write_text(json.dumps(config))
        torch.nn.ModuleDict.get = torch.nn.ModuleDict.__getitem__  # which its freeze calls
        self.module.train(file, self.path, Path(train), Path(dev), rand_seed=0)

    def load(self) -> None:
        self.parser = self.module.BiAffineParser.load(self.path)
        self.parser.to("cuda" if torch.cuda.is_available() else "cpu")

    def parse_file(self, source: str, target: str) -> None:
        with Path(source).open(encoding="utf-8") as lines:
            trees = [f"{tree.to_conllu()}\n\n" for tree in self.parser.parse(lines)]
        Path(target).write_text("".join(trees), "utf-8")

    def parse_words(self, words: list[str]) -> None:
        list(self.parser.parse([words], raw=True))


def main(name: str, model: str, action: str, first: str, second: str, *words: str) -> None:
    peer = {"supar": Supar, "hopsparser": Hopsparser}[name](Path(model))
    if action == "train":
        return peer.train(first, second)
    peer.load()
    # Each call gets a new sentence, as in speed.py.
    sentences = ([str(n), *words[1:]] for n in count())
    sentence_seconds = median(
        repeat(lambda: peer.parse_words(next(sentences)), number=1, repeat=50)
    )
    print(json.dumps([timeit(lambda: peer.parse_file(first, second), number=1), sentence_seconds]))


if __name__ == "__main__":
    main(*sys.argv[1:])
