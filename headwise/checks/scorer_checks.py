"""The quick checks that run before every training, on a few sentences."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from headwise.checks.diagnostics import Diagnostic, complete_check
from headwise.checks.gradient_checks import MAX_SCORE, check_gradients, get_own_parameters
from headwise.checks.static_checks import check_device
from headwise.encoder.batches import Batch, Example
from headwise.encoder.encoder import share_feature_stores
from headwise.model.parser_model import ParserModel
from headwise.serialization.weights import collect_weights, load_weights
from headwise.system.errors import ScorerError
from headwise.system.randomness import fork_rng

BATCH_HINT = (
    "The class works on one sentence, but not on a batch. Until it does, set batchsize to 1."
)
NO_RECONSTRUCTION = "the model cannot be built a second time from its class and the config"


class ScorerChecker:
    """`reconstructed` is a second, unused instance of the scorer, if one could be built."""

    def __init__(
        self,
        parser: ParserModel,
        reconstructed: nn.Module | None,
        examples: list[Example],
        batchsize: int,
    ) -> None:
        self.parser = parser.eval()
        self.scorer = parser.scorer
        self.reconstructed = reconstructed
        examples = _select_examples(examples)
        for store in parser.feature_stores:
            store.preload_features([example.ids for example in examples], parser.device)
        self.single_batches = [parser.batch([example]) for example in examples]
        self.batch = parser.batch(examples[:batchsize])

    def run_checks(self, pretrained_checksums: set[str]) -> Iterator[Diagnostic]:
        """A wrong shape raises ScorerError, because no other check can follow it."""
        yield from check_device([type(module) for module in self.scorer.modules()])
        tensor_faults = self._check_tensors()
        yield from tensor_faults
        uninitialized = self._check_uninitialized()
        yield from uninitialized
        self._validate_shapes()
        yield from complete_check("shape", [])
        yield from uninitialized or complete_check("initial weights", self.check_magnitude())

        with _add_weight_noise(self.scorer):
            diagnostics = check_gradients(self.parser, self.batch)
            diagnostics += complete_check("softmax", self._check_softmax())
            independence = complete_check("independence", self._check_independence())
        yield from diagnostics + independence
        if not tensor_faults:
            yield from complete_check("tensors", [])

        has_fatal = any(item.level == "fatal" for item in tensor_faults + diagnostics)
        if not has_fatal and not independence[0].is_failure:
            yield from complete_check("reopening", self._check_reloading(pretrained_checksums))

    def is_symmetric(self) -> bool:
        with _add_weight_noise(self.scorer):
            edges = _compute_edges(self.parser, self.single_batches[0])
        return _is_close(edges, edges.mT)

    def _validate_shapes(self) -> None:
        _compute_edges(self.parser, self.single_batches[0])
        try:
            _compute_edges(self.parser, self.batch)
        except ScorerError as error:
            raise ScorerError(f"{error} {BATCH_HINT}") from None
        except Exception as error:
            error.add_note(BATCH_HINT)
            raise

    def _check_tensors(self) -> list[Diagnostic]:
        """Ignore tensors that the reconstructed model lacks, since forward created those."""
        tensors = _find_plain_tensors(self.scorer)
        initial = _find_plain_tensors(self.reconstructed) if self.reconstructed else tensors
        diagnostics = []
        for name in sorted(tensors.keys() & initial.keys()):
            is_constant = (
                self.reconstructed is not None
                and torch.equal(tensors[name].cpu(), initial[name].cpu())
                and not tensors[name].requires_grad
            )
            message = (
                f"{name} is neither a parameter nor a buffer, so it is not trained or saved. "
                "Wrap it in nn.Parameter or, if it is constant, use register_buffer."
            )
            diagnostics.append(Diagnostic("tensors", "fault" if is_constant else "fatal", message))
        return diagnostics

    def _check_uninitialized(self) -> list[Diagnostic]:
        diagnostics = []
        for name, parameter in get_own_parameters(self.reconstructed or self.scorer).items():
            if not nn.parameter.is_lazy(parameter) and parameter.isnan().any():
                message = (
                    f"{name} is never initialized: torch.empty and torch.Tensor return arbitrary "
                    "memory. Use torch.zeros, or a function of nn.init."
                )
                diagnostics.append(Diagnostic("initial weights", "fault", message))
        return diagnostics

    def check_magnitude(self) -> list[Diagnostic]:
        """Use each word's best head, since a scorer may mask others with a large negative score."""
        for batch in self.single_batches:
            best_scores = _compute_edges(self.parser, batch)[0, :, 1:].amax(dim=0)
            extreme = best_scores[best_scores.abs().argmax()]
            if extreme.abs() > MAX_SCORE:
                message = (
                    f"the scores reach {extreme:.3g} before any training. Initialize every "
                    "parameter with small values, as nn.init.xavier_uniform_ does, and mask only "
                    "where attention_mask is 0."
                )
                return [Diagnostic("initial weights", "fault", message)]
        return []

    @torch.no_grad()
    def _check_softmax(self) -> list[Diagnostic]:
        batch = self.single_batches[0]
        scores = self.scorer(batch.x, batch.attention_mask)
        sums = [values.sum(dim) for values in (scores, scores.exp()) for dim in (1, 2)]
        if any((total - 1).abs().max() < 1e-3 for total in sums):
            message = "forward ends in a softmax, and the loss applies another. Return raw scores."
            return [Diagnostic("softmax", "fault", message)]
        return []

    def _check_independence(self) -> list[Diagnostic]:
        batched_edges = _compute_edges(self.parser, self.batch)
        if not _is_close(batched_edges, _compute_edges(self.parser, self.batch)):
            message = (
                "the scores are random even in evaluation. Use nn.Dropout, or pass "
                "training=self.training to F.dropout, and create every layer in __init__."
            )
            return [Diagnostic("independence", "fault", message)]
        if len(self.batch.lengths) == 1:
            return [Diagnostic("independence", "skipped", "the batch has a single sentence")]
        for b, n in enumerate(self.batch.lengths):
            single_edges = _compute_edges(self.parser, self.single_batches[b])[0]
            if not _is_close(single_edges, batched_edges[b, :n, :n]):
                message = (
                    "a sentence's scores depend on the padding or on the rest of its batch. Swap "
                    "axes with .transpose and not with .view or .reshape, pass attention_mask to "
                    "the encoder, and exclude the padding from any mean, softmax or LSTM."
                )
                return [Diagnostic("independence", "fault", message)]
        return []

    def _check_reloading(self, pretrained_checksums: set[str]) -> list[Diagnostic]:
        """Load the weights that would be saved into the reconstructed model, and compare."""
        if self.reconstructed is None:
            return [Diagnostic("reopening", "skipped", NO_RECONSTRUCTION)]
        parser = self.parser
        reloaded = ParserModel(self.reconstructed, parser.tokenizer, parser.device).eval()
        share_feature_stores([*parser.encoders.values(), *reloaded.encoders.values()])
        try:
            load_weights(self.reconstructed, collect_weights(self.scorer, pretrained_checksums))
        except ValueError:
            message = "the model has other pretrained weights than those that its class loads."
            return [Diagnostic("reopening", "hint", message)]
        if not _is_close(_compute_edges(parser, self.batch), _compute_edges(reloaded, self.batch)):
            message = (
                "the model gives different scores after saving and loading. Every random or "
                "learned value must be a parameter, or a persistent buffer."
            )
            return [Diagnostic("reopening", "fatal", message)]
        return []


def _select_examples(examples: list[Example]) -> list[Example]:
    """Return three short sentences of different lengths, so that their batch has padding."""
    short_examples = [example for example in examples[:50] if 2 < len(example.sentence) < 30]
    by_length = {len(example.ids): example for example in short_examples}
    return list(by_length.values())[:3] or [min(examples, key=lambda example: len(example.ids))]


@torch.no_grad()
def _compute_edges(parser: ParserModel, batch: Batch) -> Tensor:
    n = max(batch.lengths)  # on a GPU, even the longest sentence is padded
    with torch.backends.cudnn.flags(enabled=False):  # its convolutions round to TF32
        return parser(batch).edges[:, :n, :n]


def _is_close(first: Tensor, second: Tensor) -> bool:
    """Compare up to rounding, and ignore the edges that the scorer masks."""
    is_valid = (first > -MAX_SCORE) | (second > -MAX_SCORE)
    if not is_valid.any():
        return True
    tolerance = 1e-3 * first[is_valid].std(correction=0) + 1e-5 * first[is_valid].abs().max()
    return bool(((first - second)[is_valid].abs() <= tolerance).all())


@contextmanager
def _add_weight_noise(scorer: nn.Module) -> Iterator[None]:
    """Temporarily add Gaussian noise (std 0.02), since weights of zero would hide mistakes."""
    parameters = [p for p in get_own_parameters(scorer).values() if p.requires_grad]
    original_values = [parameter.detach().clone() for parameter in parameters]
    with fork_rng():
        try:
            for parameter in parameters:
                parameter.data += 0.02 * torch.randn(parameter.shape).to(parameter)
            yield
        finally:
            for parameter, value in zip(parameters, original_values, strict=True):
                parameter.data.copy_(value)


def _find_plain_tensors(scorer: nn.Module) -> dict[str, Tensor]:
    """Return the tensor attributes that are neither parameters nor buffers."""
    tensors = {}
    for path, module in scorer.named_modules():
        if type(module).__module__.startswith(("torch.", "transformers.")):
            continue
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_leaf and value.numel() > 1:
                tensors[f"{path}.{name}".removeprefix(".")] = value
    return tensors
