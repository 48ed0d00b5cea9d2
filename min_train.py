"""The training loop, for any model that scores edges.

from min_train import train
train(config, "en_ewt", model)
"""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

import mst
from headwise import Config, Sentence
from headwise.data.treebanks import load_treebank
from headwise.encoder.batches import IGNORE, Batch
from headwise.model.contract import capture_token_states
from headwise.model.parser_model import ParserModel
from headwise.system import distributed
from headwise.system.device import initialize_device
from headwise.system.randomness import seed_epoch
from headwise.training.lifecycle import start_run
from headwise.training.run import Run

WARMUP_FRACTION = 0.05  # of all updates
MAX_GRADIENT_NORM = 1.0


def train(config: Config, treebank: str | Path | Sequence[str | Path], model: nn.Module) -> Path:
    """Train the edge scorer `model` on `treebank`, and return the run's directory.

    `treebank` is a UD name such as "en_ewt", a directory, a file, or a list of them.
    `model(x, attention_mask)` maps (bs, seqlen) ids to (bs, seqlen, seqlen) scores.
    """
    config = config.copy_with(treebank=treebank).inherit_architecture()  # from init_from, if set
    device = initialize_device(config.cuda_device)
    data = load_treebank(config)  # data.train and data.dev are lists of Sentence

    with start_run(config, data, model, device) as run:
        parser = run.parser  # `model`, plus the classifiers for labels and tags
        # Pretrained weights need a lower learning rate than new ones.
        groups = [
            {"params": run.new_weights, "lr": config.learning_rate},
            {"params": run.pretrained_weights, "lr": config.encoder_learning_rate},
        ]
        optimizer = AdamW(groups, betas=config.betas, weight_decay=config.weight_decay, fused=True)
        update_count = config.epochs * run.updates_per_epoch
        schedule = LambdaLR(optimizer, lambda update: compute_rate_factor(update, update_count))

        run.restore_checkpoint(optimizer, schedule)  # only with --resume
        if run.completed_epochs < config.epochs:
            parser.encode_corpus(run.train_examples, run.dev_examples)  # runs frozen XLM-R once
        distributed.broadcast_weights(parser)  # only under torchrun
        dev_batches = parser.make_batches(run.dev_examples, config.batchsize)
        gold = [sentence for batch in dev_batches for sentence in batch.sentences]

        for epoch in range(run.completed_epochs + 1, config.epochs + 1):
            seed_epoch(config.seed, epoch)
            loss = train_epoch(run, model, optimizer, schedule)
            root_accuracy, uas, trees = evaluate(parser, dev_batches)
            metrics = {"train_loss": loss, "root_accuracy": root_accuracy, "uas": uas}
            run.finish_epoch(metrics, gold, trees, optimizer, schedule)  # saves, and logs to W&B
    return run.directory


def train_epoch(run: Run, model: nn.Module, optimizer: AdamW, schedule: LambdaLR) -> float:
    """Make one pass over the training set. Return the mean head loss per word."""
    parser = run.parser.train()
    scaler = run.scaler  # in fp16, it scales the loss against underflow; otherwise it is a no-op
    word_count = run.count_train_words()
    # A constant divisor gives a word the same weight in a short batch and in a long one.
    words_per_update = word_count / run.updates_per_epoch

    @run.graphs.wrap_step  # a no-op, unless cuda_graphs is set
    def backpropagate_loss(batch: Batch) -> torch.Tensor:
        with parser.autocast(), capture_token_states(model) as token_states:
            subword_scores = model(batch.x, batch.attention_mask)  # your forward
        output = parser.pool_subwords(batch, subword_scores, token_states)
        scores = output.edges  # (bs, head, dependent), over words
        # Each word picks its head by a softmax over dimension 1: the root and the words.
        head_loss = F.cross_entropy(scores, batch.heads, ignore_index=IGNORE, reduction="sum")
        loss = head_loss + parser.compute_column_loss(batch, output)  # labels, tags and so on
        scaler.scale(loss / words_per_update).backward()
        return head_loss.detach()  # .item() would wait for the GPU

    head_losses = []
    for batches in run.iterate_updates():
        optimizer.zero_grad()
        for batch in batches:  # just one, unless gradients are accumulated
            head_losses.append(backpropagate_loss(batch))

        distributed.sum_gradients(parser)  # only under torchrun
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parser.parameters(), MAX_GRADIENT_NORM)
        scaler.step(optimizer)  # calls optimizer.step()
        scaler.update()
        schedule.step()
    return float(sum(head_losses)) / word_count


@torch.no_grad()
def evaluate(parser: ParserModel, batches: list[Batch]) -> tuple[float, float, list[Sentence]]:
    """Return the root accuracy, the UAS and the predicted trees."""
    parser.eval()
    word_count = 0
    correct_greedy_count = 0
    correct_head_count = 0
    trees = []
    for batch in batches:
        output = parser(batch)  # your forward, and then pool_subwords, as in training
        scores = output.edges.cpu()  # (bs, head, dependent)
        # Root accuracy: each word takes its best head.
        greedy_heads = scores.argmax(dim=1)  # (bs, dependent)
        # UAS: the heads have to form a tree.
        tree_heads = torch.as_tensor(mst.decode(scores, batch.lengths))  # (bs, dependent)

        gold_heads = batch.heads.cpu()
        is_word = gold_heads != IGNORE  # not the root, the padding or a word with no known head
        word_count += count_true(is_word)
        correct_greedy_count += count_true(is_word & (greedy_heads == gold_heads))
        correct_head_count += count_true(is_word & (tree_heads == gold_heads))

        trees += parser.predict_trees(batch, output, tree_heads)  # adds labels, tags and so on
    return correct_greedy_count / word_count, correct_head_count / word_count, trees


def count_true(mask: torch.Tensor) -> int:
    return int(mask.count_nonzero())


def compute_rate_factor(update: int, update_count: int) -> float:
    """Return the learning rate's factor: linear warmup to 1, and then linear decay to 0."""
    warmup = (update + 1) / (WARMUP_FRACTION * update_count)
    decay = (update_count - update) / ((1 - WARMUP_FRACTION) * update_count)
    return min(warmup, decay, 1.0)
