"""Remove from a finished model the lexicon entries that change none of its predictions."""

import torch

from headwise.model.decoding import fill_columns
from headwise.serialization.saved_model import read_model, save_model
from headwise.serialization.weights import collect_weights
from headwise.training.run import Run
from headwise.trees.sentence import Sentence


@torch.no_grad()
def prune_lexicon(run: Run) -> None:
    """The lexicon would otherwise publish the whole training vocabulary with the model."""
    parser = run.parser.eval()
    saved = read_model(run.directory / "model")
    assert parser.columns and saved.metadata.columns
    if saved.metadata.columns.version == 1:  # a resumed run of format 4 keeps its output
        return
    last_weights = collect_weights(parser, run.pretrained_checksums).tensors
    parser.scorer.load_state_dict(saved.scorer_weights, strict=False)
    parser.columns.load_state_dict(saved.column_weights)

    used_keys = set()
    for examples in (run.train_examples, run.dev_examples):
        for batch in parser.make_batches(examples, run.config.batchsize):
            trees = [Sentence(tree.words, language=tree.language) for tree in batch.sentences]
            used_keys |= fill_columns(
                trees, [parser.bind_columns(batch, parser(batch), batch.heads)]
            )
    parser.load_state_dict(last_weights, strict=False)

    vocabulary = saved.metadata.columns
    if vocabulary.lexicon.keys() - used_keys:
        entries = vocabulary.lexicon.items()
        vocabulary.lexicon = {key: lemmas for key, lemmas in entries if key in used_keys}
        save_model(saved)
