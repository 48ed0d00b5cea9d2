"""Project the plain loop's time from a sample: 12 frozen layers at every step, random batches."""

import random
from collections.abc import Callable
from timeit import timeit

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel

from biaffine import BiaffineParsingModel
from headwise import Config, Sentence
from headwise.data.treebanks import load_treebank
from headwise.encoder.batches import IGNORE, Example
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.model.parser_model import ParserModel
from headwise.system.device import resolve_device
from min_train import evaluate

STEPS = 30


class PlainEncoder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.xlmr = AutoModel.from_pretrained(name).requires_grad_(False)

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        return self.xlmr(x, attention_mask).last_hidden_state


def project_run_time(treebank: str) -> dict[str, float]:
    """Return the seconds of a whole run. model.train() turns XLM-R's dropout on, unless undone."""
    config = Config(treebank=treebank)
    data = load_treebank(config)
    size = config.batchsize
    scorer = BiaffineParsingModel(config)
    scorer.add_module("encoder", PlainEncoder(config.encoder))
    tokenizer = SubwordTokenizer(PretrainedCheckpoint(config.encoder))
    parser = ParserModel(scorer, tokenizer, resolve_device(config.cuda_device))
    optimizer = torch.optim.AdamW(parser.parameters())

    def train_step(examples: list[Example]) -> float:
        optimizer.zero_grad()
        batch = parser.batch(examples)
        loss = F.cross_entropy(parser(batch).edges, batch.heads, ignore_index=IGNORE)
        loss.backward()
        optimizer.step()
        return loss.item()  # waits for a GPU

    def project_seconds(
        sentences: list[Sentence], process_batch: Callable[[list[Example]], object]
    ) -> float:
        """Scaled by the padded size of a whole epoch's batches, which varies much between them."""
        examples = parser.examples(random.Random(0).sample(sentences, len(sentences)))
        groups = [examples[i : i + size] for i in range(0, len(examples), size)]
        padded = [len(group) * max(len(e.ids) for e in group) for group in groups]
        process_batch(groups[-1])  # warms up
        sample = timeit(lambda: [process_batch(group) for group in groups[:STEPS]], number=1)
        return config.epochs * sample * sum(padded) / sum(padded[:STEPS])

    dev_seconds = project_seconds(
        data.dev, lambda examples: evaluate(parser, [parser.batch(examples)])
    )
    parser.train()
    train_seconds = project_seconds(data.train, train_step)
    scorer.encoder.eval()
    return {
        "plain loop": train_seconds + dev_seconds,
        "without dropout": project_seconds(data.train, train_step) + dev_seconds,
    }
