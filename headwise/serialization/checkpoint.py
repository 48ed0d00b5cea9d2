"""The training state after an epoch, from which a run resumes exactly."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from xxhash import xxh3_128

from headwise.data.treebanks import Treebank
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.model.parser_model import ParserModel
from headwise.serialization import migrations
from headwise.serialization.encoder_source import EncoderSource
from headwise.serialization.probe import ScorerProbe, validate_probe
from headwise.serialization.saved_model import read_model, translate_read_errors, validate_format
from headwise.serialization.weights import Weights, load_weights
from headwise.system.errors import HeadwiseError, summarize_error
from headwise.system.files import write_atomically

CHECKPOINT_FILE = "checkpoint.safetensors"


class CheckpointMetadata(BaseModel):
    format: int = migrations.FORMAT
    rows: list[dict[str, int | float]]  # of metrics.jsonl
    fingerprint: str  # of the data and the encoder
    settings: dict[str, Any]
    space_before_words: bool
    pretrained: dict[str, str] | None  # the checksums of the omitted tensors
    schedule: dict[str, Any]
    scaler: dict[str, Any]
    scorer_probe: ScorerProbe | None = None


@dataclass
class Checkpoint:
    path: Path
    metadata: CheckpointMetadata
    tensors: dict[str, Tensor]  # "random", "weights/NAME" and "optimizer/NAME/MOMENT"


def save_checkpoint(
    directory: Path,
    metadata: CheckpointMetadata,
    weights: dict[str, Tensor],
    parser: ParserModel,
    optimizer: Optimizer,
) -> None:
    """Write one file atomically, so that a crash leaves this epoch or the previous one."""
    tensors = {"random": torch.get_rng_state()}
    tensors |= {f"weights/{name}": tensor for name, tensor in weights.items()}
    names = _get_parameter_names(parser, optimizer)
    for index, moments in optimizer.state_dict()["state"].items():
        for moment, tensor in moments.items():
            tensors[f"optimizer/{names[index]}/{moment}"] = tensor.cpu().contiguous()
    with write_atomically(directory / CHECKPOINT_FILE) as temporary_path:
        temporary_path.write_bytes(save(tensors, {"about": json.dumps(metadata.model_dump())}))


def load_checkpoint(
    directory: Path, scorer: nn.Module, treebank: Treebank, pretrained: PretrainedCheckpoint
) -> Checkpoint:
    """Read a checkpoint of any format. The other arguments are needed to convert an old one."""
    path = directory / CHECKPOINT_FILE
    with translate_read_errors(path), safe_open(path, "pt") as file:
        fields = json.loads(file.metadata()["about"])
        names = file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}  # releases the mapping
        if "format" not in fields:
            model = read_model(directory / "model").metadata
            is_unchanged = migrations.matches_legacy_fingerprint(fields, model, treebank)
            fields, tensors = migrations.migrate_checkpoint(fields, tensors, model, scorer)
            if is_unchanged and model.sources[0].matches(pretrained):
                tasks = model.columns.classes if model.columns else {}
                source = EncoderSource.from_pretrained(pretrained)
                fields["fingerprint"] = compute_fingerprint(treebank, tasks, source)
        validate_format(fields["format"], directory)
        return Checkpoint(path, CheckpointMetadata.model_validate(fields), tensors)


def restore_checkpoint(
    checkpoint: Checkpoint,
    parser: ParserModel,
    optimizer: Optimizer,
    schedule: LRScheduler,
    scaler: GradScaler,
) -> None:
    metadata = checkpoint.metadata
    index_by_name = {name: i for i, name in enumerate(_get_parameter_names(parser, optimizer))}
    weights = {}
    optimizer_state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    try:
        for key, tensor in checkpoint.tensors.items():
            match key.split("/"):
                case ["weights", name]:
                    weights[name] = tensor
                case ["optimizer", name, moment]:
                    optimizer_state[index_by_name[name]][moment] = tensor
        load_weights(parser, Weights(weights, metadata.pretrained))
        validate_probe(parser, metadata.scorer_probe)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})
        schedule.load_state_dict(dict(metadata.schedule))
        for group, rate in zip(optimizer.param_groups, schedule.get_last_lr(), strict=True):
            group["lr"] = rate
        if metadata.scaler:  # empty unless the run was in fp16
            scaler.load_state_dict(metadata.scaler)
        torch.set_rng_state(checkpoint.tensors["random"])
    except (ValueError, LookupError, RuntimeError) as error:
        raise HeadwiseError(
            f"{checkpoint.path} does not match this model: {summarize_error(error)}."
        ) from None


def compute_fingerprint(treebank: Treebank, tasks: Iterable[str], source: EncoderSource) -> str:
    """Hash the data and the encoder, to detect a change before resuming."""
    digest = xxh3_128(json.dumps([[source.checksum, source.probe]]).encode())
    for tree in treebank.train + treebank.dev:
        columns = [tree.words, tree.heads, *map(tree.get_column, tasks)]
        digest.update(json.dumps(columns).encode())
    return digest.hexdigest()


def _get_parameter_names(parser: ParserModel, optimizer: Optimizer) -> list[str]:
    """Return the names in the order of the optimizer's indices."""
    name_by_parameter = {parameter: name for name, parameter in parser.named_parameters()}
    return [name_by_parameter[p] for group in optimizer.param_groups for p in group["params"]]
