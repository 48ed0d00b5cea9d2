"""Collect and load the tensors of a model, except those that equal its pretrained checkpoint."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor, nn

from headwise.encoder.encoder import Encoder
from headwise.encoder.pretrained import PretrainedCheckpoint, hash_tensor
from headwise.system.errors import HeadwiseError


class Weights(NamedTuple):
    tensors: dict[str, Tensor]
    omitted: dict[str, str] | None  # the checksum of each omitted tensor; None if not recorded


def read_pretrained_checksums(scorer: nn.Module, pretrained: PretrainedCheckpoint) -> set[str]:
    """Hash every tensor of the checkpoints that `scorer` loaded through transformers itself."""
    if not find_transformers_parameters(scorer):
        return set()
    checksums = set(map(hash_tensor, pretrained.read_weights().values()))
    other_names = set(map(_get_checkpoint_name, scorer.modules()))
    for name in other_names - {"", pretrained.name, str(pretrained.directory)}:
        with suppress(HeadwiseError):  # its tensors are then saved like any others
            checksums |= set(map(hash_tensor, PretrainedCheckpoint(name).read_weights().values()))
    return checksums


def find_transformers_parameters(model: nn.Module) -> set[str]:
    """Return the names of the parameters of transformers modules outside any Encoder."""
    in_transformers = set()
    in_encoders = set()
    for module in model.modules():
        if isinstance(module, Encoder):
            in_encoders |= set(module.parameters())
        elif is_transformers_module(module):
            in_transformers |= set(module.parameters())
    selected = in_transformers - in_encoders
    parameters = model.named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if parameter in selected}


def is_transformers_module(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


def find_pretrained_parameters(model: nn.Module, checksums: set[str]) -> set[nn.Parameter]:
    """Return the parameters that start from pretrained values."""
    pretrained = set()
    for module in model.modules():
        if isinstance(module, Encoder) or _get_checkpoint_name(module):
            pretrained |= set(module.parameters())
    for name in find_transformers_parameters(model):  # e.g. layers detached from their model
        parameter = model.get_parameter(name)
        is_constant = parameter.min() == parameter.max()  # it could match by coincidence
        if parameter not in pretrained and not is_constant and hash_tensor(parameter) in checksums:
            pretrained.add(parameter)
    return pretrained


def collect_weights(model: nn.Module, pretrained_checksums: Collection[str] = ()) -> Weights:
    """Omit tensors whose checksum is in `pretrained_checksums`, regardless of `requires_grad`."""
    candidates = find_transformers_parameters(model)
    tensors = {}
    omitted = {}
    for name, tensor in model.state_dict().items():
        if name in candidates and (checksum := hash_tensor(tensor)) in pretrained_checksums:
            omitted[name] = checksum
        else:
            tensors[name] = tensor.cpu().contiguous().clone()  # safetensors rejects shared storage
    return Weights(tensors, omitted)


def load_weights(model: nn.Module, weights: Weights, optional_names: Collection[str] = ()) -> None:
    """Raise ValueError unless every tensor of `model` ends up with the value that was saved."""
    state = model.state_dict(keep_vars=True)
    for name, tensor in weights.tensors.items():
        if name not in state:
            raise ValueError(f"the saved model has the unexpected weight {name}")
        if not nn.parameter.is_lazy(state[name]) and tensor.shape != state[name].shape:
            raise ValueError(
                f"shape mismatch for {name}: the saved model has {list(tensor.shape)}, "
                f"the new model has {list(state[name].shape)}"
            )

    omitted = find_transformers_parameters(model) if weights.omitted is None else weights.omitted
    for name in state:
        if name in weights.tensors or name in optional_names:
            continue
        if name not in omitted:
            raise ValueError(f"the saved model is missing the weight {name}")
        if weights.omitted and weights.omitted[name] != hash_tensor(state[name]):
            raise ValueError(f"checksum mismatch for the pretrained weight {name}")
    model.load_state_dict(weights.tensors, strict=False)


def _get_checkpoint_name(module: nn.Module) -> str:
    """Return the argument of from_pretrained, or "" if that did not create `module`."""
    return getattr(module, "name_or_path", "")
