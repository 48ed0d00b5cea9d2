"""All the checks of `headwise check`: the quick ones, and then overfitting ten sentences."""

import traceback
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parameter import is_lazy

from headwise.architectures import ModelFactory, get_setting_parameters, instantiate_model
from headwise.checks.diagnostics import Diagnostic, complete_check, sort_diagnostics
from headwise.checks.reconstruction import reconstruct_model
from headwise.checks.scorer_checks import ScorerChecker
from headwise.checks.static_checks import check_device
from headwise.config import Config
from headwise.conllu import read_trees
from headwise.data.treebanks import SAMPLE_DIRECTORY
from headwise.encoder.batches import IGNORE, Example
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.model.parser_model import ParserModel
from headwise.serialization.weights import find_pretrained_parameters, read_pretrained_checksums
from headwise.system.device import resolve_device
from headwise.system.errors import HeadwiseError, ScorerError
from headwise.system.randomness import fork_rng

MAX_UPDATES = 150
MIN_ACCURACY = 0.8  # low enough for the symmetric baseline


@dataclass
class ScorerReport:
    diagnostics: list[Diagnostic]  # at least one for each of CHECKS, in that order
    weight_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of the trainable ones
    is_symmetric: bool | None = None  # whether an edge and its reverse get the same score


def check_scorer(factory: ModelFactory, config: Config) -> ScorerReport:
    config.validate_keys(list(get_setting_parameters(factory)))
    report = ScorerReport(check_device([factory]))  # first, since a CUDA call may fail __init__
    try:
        _fill_report(report, factory, config)
    except ScorerError as error:
        report.diagnostics.append(Diagnostic("shape", "fatal", str(error)))
    except HeadwiseError:
        raise
    except Exception as error:  # raised by the scorer's own code
        traceback.print_exc()
        message = " ".join([f"it raised {error!r}.", *getattr(error, "__notes__", [])])
        report.diagnostics.append(Diagnostic("shape", "fatal", message))
    report.diagnostics = sort_diagnostics(report.diagnostics)
    return report


def _fill_report(report: ScorerReport, factory: ModelFactory, config: Config) -> None:
    trees = read_trees(SAMPLE_DIRECTORY / "en_sample-ud-train.conllu")
    pretrained = PretrainedCheckpoint(config.encoder)
    with fork_rng(config.seed):
        scorer = instantiate_model(factory, config)
    parser = ParserModel(scorer, SubwordTokenizer(pretrained), resolve_device(config.cuda_device))
    examples = parser.examples([tree for tree in trees if 5 <= len(tree) <= 10][:10])
    for store in parser.feature_stores:  # so that the next check need not load the encoder
        store.cache_features([example.ids for example in examples], parser.device)
    checksums = read_pretrained_checksums(scorer, pretrained)
    reconstructed = reconstruct_model(factory, config)

    second_instance = reconstructed.model if reconstructed else None
    checker = ScorerChecker(parser, second_instance, examples, config.batchsize)
    for diagnostic in checker.run_checks(checksums):
        report.diagnostics.append(diagnostic)
    report.is_symmetric = checker.is_symmetric()
    trainable = {name: p for name, p in scorer.named_parameters() if p.requires_grad}
    report.weight_shapes = {n: tuple(p.shape) for n, p in trainable.items() if not is_lazy(p)}
    if any(diagnostic.level == "fatal" for diagnostic in report.diagnostics):
        return

    for parameter in find_pretrained_parameters(scorer, checksums):
        parameter.requires_grad_(False)  # training these is slow, and not needed to overfit
    with fork_rng(config.seed):
        parser.call_before_training(len(examples), MAX_UPDATES)
    report.diagnostics += checker.check_magnitude()  # the hook may have changed the weights
    report.diagnostics += complete_check("fit", _check_overfitting(parser, examples, config))


def _check_overfitting(
    parser: ParserModel, examples: list[Example], config: Config
) -> list[Diagnostic]:
    trainable: list[nn.Parameter] = [p for p in parser.parameters() if p.requires_grad]
    if not trainable:
        return [Diagnostic("fit", "skipped", "only pretrained weights are trainable")]
    parser.encode_corpus(examples, [])
    batches = parser.make_batches(examples, config.batchsize)
    word_count = sum(len(example.sentence) for example in examples)
    optimizer = torch.optim.AdamW(trainable, config.learning_rate, config.betas)

    for _ in range(MAX_UPDATES):
        optimizer.zero_grad()
        correct_count = 0
        for batch in batches:
            with torch.backends.cudnn.flags(enabled=False):  # for RNNs in eval
                scores = parser.eval()(batch).edges
            F.cross_entropy(scores, batch.heads, ignore_index=IGNORE, reduction="sum").backward()
            correct_count += int(torch.count_nonzero(scores.argmax(dim=1) == batch.heads))
        if correct_count >= MIN_ACCURACY * word_count:
            return []
        nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
    message = (
        f"after {MAX_UPDATES} updates on {len(examples)} sentences, only "
        f"{correct_count / word_count:.0%} of their heads are correct. The score must combine head "
        "and dependent, as a product or a hidden layer does and a plain sum does not. Or "
        f"learning_rate={config.learning_rate} is unsuitable."
    )
    return [Diagnostic("fit", "fault", message)]
