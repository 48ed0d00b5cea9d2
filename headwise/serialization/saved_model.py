"""Write and read a run's model/ directory. docs/design.md describes the format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from headwise.architectures import SOURCE_FILE
from headwise.config import Config
from headwise.model.vocabulary import LabelVocabulary
from headwise.segmenter.trained import SegmenterSettings
from headwise.serialization.encoder_source import EncoderSource
from headwise.serialization.migrations import FORMAT, migrate_model
from headwise.serialization.probe import ScorerProbe
from headwise.system.errors import HeadwiseError, summarize_error
from headwise.system.files import resolve_directory, update_directory

METADATA_FILE = "model.json"
ENSEMBLE_FILE = "ensemble.json"
Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class EncoderLayers(BaseModel):
    layers: NonNegativeInt
    tuned: NonNegativeInt


class ModelMetadata(BaseModel):
    """The content of model.json."""

    model_config = ConfigDict(populate_by_name=True)

    format: int
    class_name: str = Field(alias="class")
    code: str | None  # an `architecture` that rebuilds the scorer, if there is one
    has_source: bool  # whether the file in `code` is the saved copy
    import_directory: str | None  # set only if that file imports a module next to it
    config: dict[str, Any]
    sources: Annotated[list[EncoderSource], Field(min_length=1)]  # only a committee has several
    encoders: dict[str, EncoderLayers]  # each Encoder in the scorer, by its attribute path
    space_before_words: bool
    columns: LabelVocabulary | None
    pretrained: dict[str, str] | None  # the checksums of the scorer's omitted tensors
    segmenter: SegmenterSettings | None
    temperature: Temperature
    treebank: str
    metrics: dict[str, int | float]
    scorer_probe: ScorerProbe | None


class EnsembleMetadata(BaseModel):
    """The content of ensemble.json."""

    member_count: Annotated[int, Field(ge=1, le=1000)]
    temperature: Temperature
    metrics: dict[str, float]


@dataclass
class SavedModel:
    directory: Path
    metadata: ModelMetadata
    scorer_weights: dict[str, Tensor]
    column_weights: dict[str, Tensor]
    segmenter_weights: dict[str, Tensor]
    source: bytes | None  # the content of SOURCE_FILE

    @cached_property
    def config(self) -> Config:
        return Config.model_validate(self.metadata.config)


def save_model(model: SavedModel) -> None:
    """Replace the files in `model.directory` atomically."""
    files = {
        METADATA_FILE: model.metadata.model_dump_json(by_alias=True, indent=1).encode(),
        "model.safetensors": save(model.scorer_weights),
    }
    if model.metadata.columns:
        files["columns.safetensors"] = save(model.column_weights)
    if model.metadata.segmenter:
        files["segmenter.safetensors"] = save(model.segmenter_weights)
    if model.source is not None:
        files[SOURCE_FILE] = model.source
    update_directory(model.directory, files)


def has_model(directory: Path) -> bool:
    return (resolve_directory(directory) / METADATA_FILE).is_file()


def read_model(directory: Path) -> SavedModel:
    """Read a model of any format, and convert it to the current one."""
    current_directory = resolve_directory(directory)

    def read_tensors(name: str) -> dict[str, Tensor]:
        return load((current_directory / f"{name}.safetensors").read_bytes())

    with translate_read_errors(directory):
        fields = json.loads((current_directory / METADATA_FILE).read_bytes())
        validate_format(fields["format"], directory)
        scorer_weights = read_tensors("model")
        fields, column_weights = migrate_model(fields, scorer_weights, read_tensors)
        metadata = ModelMetadata.model_validate(fields)
        model = SavedModel(directory.absolute(), metadata, scorer_weights, column_weights, {}, None)
        if metadata.segmenter:
            model.segmenter_weights = read_tensors("segmenter")
        if metadata.has_source:
            model.source = (current_directory / SOURCE_FILE).read_bytes()
        if len(metadata.sources) != len(model.config.encoders):
            raise ValueError("sources does not have one entry per encoder")
        return model


def read_ensemble_metadata(directory: Path) -> EnsembleMetadata | None:
    path = directory / ENSEMBLE_FILE
    if not path.exists():
        return None
    with translate_read_errors(path):
        return EnsembleMetadata.model_validate_json(path.read_bytes())


def validate_format(format_number: int, directory: Path) -> None:
    if format_number > FORMAT:
        raise HeadwiseError(
            f"{directory} has format {format_number}, and this version of headwise reads formats "
            f"up to {FORMAT}. Upgrade headwise."
        )


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = ": ".join([*map(str, first_error["loc"]), first_error["msg"]])
        raise HeadwiseError(f"{path} is corrupt ({reason}).") from None
    except KeyError as error:
        raise HeadwiseError(f"{path} is corrupt (the key {error} is missing).") from None
    except (ValueError, TypeError, AttributeError, RecursionError, SafetensorError) as error:
        raise HeadwiseError(f"{path} is corrupt ({summarize_error(error)}).") from None
    except OSError as error:
        raise HeadwiseError(f"{path} is corrupt or cannot be read ({error}).") from None
