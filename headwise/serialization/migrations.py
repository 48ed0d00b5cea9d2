"""Convert the files of earlier releases to the current format. Only this module knows them.

Format 1 has heads only. Format 2 adds a labeller, 3 a temperature, 4 all columns and a segmenter,
and 5 the scorer's source and probe. Formats 3 and 4 may hold a committee of scorers.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from headwise.architectures import ModelFactory, instantiate_model
from headwise.config import BUILT_IN_ARCHITECTURES, Config
from headwise.data.treebanks import Treebank
from headwise.encoder.encoder import Encoder
from headwise.encoder.pretrained import NON_MODEL_FILE, hash_files
from headwise.model.contract import capture_token_states, select_token_states
from headwise.model.parser_model import ParserModel

Fields = dict[str, Any]
Tensors = dict[str, Tensor]

FORMAT = 5
FORMAT_5_DEFAULTS = {"has_source": False, "import_directory": None, "scorer_probe": None}
# The labeller's parameters, in their original order, with the current name and the task of each.
LABELLER_PARAMETERS = {
    "distance": ("edges.distance", "labels"),
    "head.weight": ("edges.head.weight", "labels"),
    "head.bias": ("edges.head.bias", "labels"),
    "dependent.weight": ("edges.dependent.weight", "labels"),
    "dependent.bias": ("edges.dependent.bias", "labels"),
    "classifier.weight": ("classifiers.labels.weight", "labels"),
    "classifier.bias": ("classifiers.labels.bias", "labels"),
    "tagger.weight": ("classifiers.upos.weight", "upos"),
    "tagger.bias": ("classifiers.upos.bias", "upos"),
}


class Committee(nn.Module):
    """Scorers that share the column heads, and so cannot be split into an ensemble."""

    def __init__(self, factory: ModelFactory, config: Config) -> None:
        super().__init__()
        self.members = nn.ModuleList([instantiate_model(factory, config)])
        for name in config.more_encoders:
            member_config = config.copy_with(encoder=name, encoder_layers=None)
            self.members.append(instantiate_model(factory, member_config))
        self.states = nn.Identity()  # outputs the members' concatenated states
        self.token_states = "states" if getattr(self.members[0], "token_states", None) else None

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        all_scores = []
        all_states = []
        for member in self.members:
            with capture_token_states(member) as captured:
                all_scores.append(member(x, attention_mask))
            if (states := select_token_states(member, x, captured)) is not None:
                all_states.append(states)
        if all_states:
            self.states(torch.cat(all_states, dim=2) / len(all_states))
        return torch.stack(all_scores).mean(dim=0)


def extract_committee_member(saved: Any, parser: ParserModel) -> Any:
    """Reduce a committee's SavedModel to the first scorer with the encoder of `parser`.

    Any other SavedModel is returned unchanged.
    """
    metadata = saved.metadata
    if len(metadata.sources) == 1:
        return saved
    expected_layers = [encoder.layers for encoder in parser.encoders.values()]
    for i, source in enumerate(metadata.sources):
        encoders = _select_member(metadata.encoders, i)
        layers = [encoder.layers for encoder in encoders.values()]
        if layers == expected_layers and source.matches(parser.tokenizer.pretrained):
            changes = {
                "sources": [source],
                "encoders": encoders,
                "pretrained": metadata.pretrained and _select_member(metadata.pretrained, i),
                "columns": None,  # their input is the states of all members
            }
            weights = _select_member(saved.scorer_weights, i)
            metadata = metadata.model_copy(update=changes)
            return replace(saved, metadata=metadata, scorer_weights=weights)
    return saved


def migrate_model(
    fields: Fields, scorer_weights: Tensors, read_tensors: Callable[[str], Tensors]
) -> tuple[Fields, Tensors]:
    """Return the fields of model.json in the current format, and the column heads' weights."""
    if fields["format"] < 4:
        vocabulary, column_weights = _convert_labeller(fields, read_tensors)
        fields = _convert_to_format_4(fields, scorer_weights) | {"columns": vocabulary}
    else:
        column_weights = read_tensors("columns") if fields["columns"] else {}
    if fields["format"] < 5:
        fields = fields | FORMAT_5_DEFAULTS | {"format": 5}
    return fields, column_weights


def migrate_checkpoint(
    fields: Fields, tensors: Tensors, model_metadata: Any, scorer: nn.Module
) -> tuple[Fields, Tensors]:
    """Format 3 kept the settings in model.json, and keyed AdamW's state by parameter index."""
    tasks = model_metadata.columns.classes if model_metadata.columns else {}
    new_names = {f"0.{name}": f"scorer.{name}" for name in scorer.state_dict()}
    for name, (new_name, task) in LABELLER_PARAMETERS.items():
        if task in tasks:  # a column that was all _ has no head now
            new_names[f"1.{name}"] = f"columns.{new_name}"

    encoders = [module for module in scorer.modules() if isinstance(module, Encoder)]
    tuned = {parameter for encoder in encoders for parameter in encoder.parameters()}
    trainable = {f"0.{name}": p for name, p in scorer.named_parameters() if p.requires_grad}
    optimizer_order = [name for name in trainable if trainable[name] not in tuned]
    if "weights/1.distance" in tensors:
        optimizer_order += [f"1.{name}" for name in LABELLER_PARAMETERS]
    optimizer_order += [name for name in trainable if trainable[name] in tuned]

    new_tensors = {"random": tensors["random"]}
    for key, tensor in tensors.items():
        prefix, _, suffix = key.partition("/")
        if prefix == "weights" and suffix in new_names:
            new_tensors[f"weights/{new_names[suffix]}"] = tensor
        elif prefix.isdecimal() and (name := optimizer_order[int(prefix)]) in new_names:
            new_tensors[f"optimizer/{new_names[name]}/{suffix}"] = tensor

    new_fields = {
        "format": FORMAT,
        "rows": fields["rows"],
        "fingerprint": fields["data"],
        "settings": model_metadata.config,
        "space_before_words": False,
        "pretrained": None,
        "schedule": fields["schedule"],
        "scaler": fields["scaler"],
    }
    return new_fields, new_tensors


def matches_legacy_fingerprint(fields: Fields, model_metadata: Any, treebank: Treebank) -> bool:
    """A format 3 checkpoint has a hash of the data, and of the revision of each Encoder."""
    revisions = [model_metadata.sources[0].revision for _ in model_metadata.encoders]
    digest = hashlib.sha1(json.dumps(revisions).encode())
    for tree in treebank.train + treebank.dev:
        digest.update(json.dumps([tree.words, tree.heads, tree.labels, tree.tags]).encode())
    return digest.hexdigest() == fields["data"]


def matches_legacy_revision(directory: Path, revision: str) -> bool:
    """Up to format 3, a directory's hash included files such as a README, which may be new."""
    files = [path for path in directory.iterdir() if path.is_file()]
    optional = [path for path in files if NON_MODEL_FILE.fullmatch(path.name)][:8]
    required = [path for path in files if path not in optional]
    sizes = range(len(optional) + 1)
    subsets = (subset for size in sizes for subset in combinations(optional, size))
    return any(hash_files([*required, *subset]) == revision for subset in subsets)


def _convert_to_format_4(fields: Fields, weights: Tensors) -> Fields:
    config = fields["config"]
    encoder_names = [config["encoder"], *config.get("more_encoders", [])]
    return {
        "format": 4,
        "class": fields["class"],
        "code": _infer_code(fields),
        "config": config,
        "sources": [_infer_source(fields, name, i) for i, name in enumerate(encoder_names)],
        "encoders": {
            attribute: {"layers": encoder["layers"], "tuned": _count_tuned(attribute, weights)}
            for attribute, encoder in fields["encoders"].items()
        },
        "space_before_words": False,
        "pretrained": None,
        "segmenter": None,
        "temperature": fields["temperature"] if fields["format"] == 3 else 1,
        "treebank": fields["treebank"],
        "metrics": fields["metrics"],
    }


def _convert_labeller(
    fields: Fields, read_tensors: Callable[[str], Tensors]
) -> tuple[Fields | None, Tensors]:
    """Return the fields of a LabelVocabulary, and the weights of its ColumnHeads."""
    labeller = fields["labeller"] if fields["format"] > 1 else None
    if not labeller:
        return None, {}
    classes = {"labels": labeller["labels"], "upos": labeller["tags"]}
    classes = {task: names for task, names in classes.items() if names != ["_"]}
    if not classes:
        return None, {}
    tensors = read_tensors("labeller")
    weights = {
        new_name: tensors[name]
        for name, (new_name, task) in LABELLER_PARAMETERS.items()
        if task in classes
    }
    return {"width": tensors["tagger.weight"].shape[1], "classes": classes, "lexicon": {}}, weights


def _select_member(values: dict[str, Any], member_index: int) -> dict[str, Any]:
    prefix = f"members.{member_index}."
    return {name.removeprefix(prefix): values[name] for name in values if name.startswith(prefix)}


def _infer_code(fields: Fields) -> str | None:
    architecture = fields["config"]["architecture"]
    target = BUILT_IN_ARCHITECTURES.get(architecture.lower(), architecture)
    if fields["class"] == "Committee" or target.endswith(f":{fields['class']}"):
        return architecture
    return None


def _infer_source(fields: Fields, name: str, member_index: int) -> Fields:
    """A scorer that loaded its own encoder has no recorded revision."""
    prefix = f"members.{member_index}." if member_index else ""
    for attribute, encoder in fields["encoders"].items():
        if attribute.startswith(prefix):
            return {"name": encoder["name"], "revision": encoder["revision"]}
    return {"name": name, "revision": None}


def _count_tuned(attribute: str, weights: Tensors) -> int:
    prefix = f"{attribute}.tuned."
    layers = {name.removeprefix(prefix).split(".")[0] for name in weights if prefix in name}
    return len(layers)
