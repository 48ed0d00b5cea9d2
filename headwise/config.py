"""The settings of a run, and the YAML file that holds them."""

import ast
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from headwise.system.errors import HeadwiseError, suggest_match
from headwise.system.reading import read_text

logger = logging.getLogger(__name__)

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Treebanks = str | Annotated[list[str], Field(min_length=1)]
Task = Literal["labels", "upos", "xpos", "feats", "lemmas", "segmentation"]

TASKS: tuple[Task, ...] = get_args(Task)
BUILT_IN_ARCHITECTURES = {
    "mlp": "simplemodel:MlpParsingModel",
    "biaffine": "biaffine:BiaffineParsingModel",
    "disentangled": "disentangled:DisentangledParsingModel",
}
SHAPE_KEYS = (
    *("architecture", "mlp_dim", "mlp_layers"),
    *("context_layers", "context_dim", "transformer_activation"),
)
PRETRAINED_DIRECTORY = Path(__file__).parent / "pretrained"
SHIPPED_RUNS = ("multilingual",)
SELF_TRAINING_KEYS = ("teachers", "min_confidence", "generations", "student_epochs")
NULL_STRINGS = ("", "~", "null", "none")
MAX_PARAMETERS = 250_000_000  # in a scorer's own layers
MAX_FILE_LENGTH = 100_000  # characters


class Config(BaseModel):
    """Every key is optional, and is documented in config-example.yml.

    Any other key must be an argument of the scorer's constructor, which `validate_keys` checks.
    """

    model_config = ConfigDict(
        extra="allow", validate_assignment=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    architecture: str = "biaffine"
    mlp_dim: Annotated[int, Field(ge=1, le=10_000)] = 500
    mlp_layers: Annotated[int, Field(ge=1, le=100)] = 1
    context_layers: Annotated[int, Field(ge=0, le=100)] = 2
    context_dim: Annotated[int, Field(ge=64, le=4096, multiple_of=64)] = 256
    dropout: Fraction = 0.25
    transformer_activation: Literal["gelu", "relu", "leaky_relu", "silu", "tanh"] = "gelu"

    encoder: str = "FacebookAI/xlm-roberta-base"
    encoder_layers: NonNegativeInt | None = None
    more_encoders: Annotated[list[str], Field(max_length=20)] = []
    finetune_layers: NonNegativeInt = 0
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "auto"

    treebank: Treebanks = "en_ewt"
    dev_treebank: Treebanks | None = None
    limit_train: PositiveInt | None = None
    limit_dev: PositiveInt | None = None
    limit_per_treebank: PositiveInt | None = None
    limit_segmenter: PositiveInt | None = None
    tasks: list[Task] = ["labels", "upos"]

    epochs: PositiveInt = 10
    segmenter_epochs: PositiveInt | None = None
    batchsize: PositiveInt = 32
    gradient_accumulation: PositiveInt = 1
    learning_rate: PositiveFloat = 2e-3
    encoder_learning_rate: PositiveFloat = 1e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    weight_decay: Fraction = 0.01
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    init_from: Path | None = None
    resume: Path | None = None
    trust_code: bool = False
    cuda_device: str = "0"
    cuda_graphs: bool = False

    teachers: PositiveInt = 3
    min_confidence: Fraction = 0.7
    generations: PositiveInt = 1
    student_epochs: PositiveInt = 4

    run_name: Annotated[str, Field(max_length=128)] | None = None
    wandb_project: Annotated[str, Field(pattern=r"^[^/\\#?%:,]{1,128}$")] = "headwise"
    wandb_examples: bool = False
    output_dir: Path | None = None

    @classmethod
    def load(cls, path: str | Path | None = "config.yml", **overrides: Any) -> Self:
        """Return the config in the YAML file at `path`, or the defaults if `path` is None.

        `overrides` replace the file's values. An invalid value raises HeadwiseError.
        """
        config = cls.from_values(read_settings(path, overrides))
        config.validate_built_in_keys()
        return config

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        """Parse values from YAML or the command line. A null value selects the default."""
        parsed = {key: value for key, value in values.items() if not is_null(value)}
        if str(values.get("tasks")) == "none":  # a list of no tasks, unlike null and None
            parsed["tasks"] = []
        for key, value in parsed.items():
            if key not in cls.model_fields:
                parsed[key] = _parse_literal(value)
        return cls._validate_values(parsed)

    @classmethod
    def _validate_values(cls, values: dict[str, Any]) -> Self:
        """Report the first invalid value as a HeadwiseError."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            reason = first_error["msg"].removeprefix("Value error, ")
            if not first_error["loc"]:
                raise HeadwiseError(f"{reason}.") from None
            key = str(first_error["loc"][0])
            raise HeadwiseError(f"{key} cannot be {values[key]!r:.200}: {reason}.") from None

    @property
    def encoders(self) -> list[str]:
        return [self.encoder, *self.more_encoders]

    @property
    def update_size(self) -> int:
        """The number of sentences per optimizer step."""
        return self.batchsize * self.gradient_accumulation

    def copy_with(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        explicit_values = {key: value for key, value in self if key in self.model_fields_set}
        return self._validate_values(explicit_values | changes)

    def inherit_architecture(self) -> Self:
        """Return a copy in which `init_from` sets each shape key that has its default value."""
        if not self.init_from or self.resume:  # a resumed run has recorded them
            return self
        saved = _read_saved_config(locate_run(self.init_from))
        architecture = str(saved.get("architecture")).lower()
        is_same_scorer = self.architecture.lower() in (architecture, Config().architecture)
        is_committee = saved.get("more_encoders")  # whose scorers differ in their shapes
        if architecture not in BUILT_IN_ARCHITECTURES or not is_same_scorer or is_committee:
            return self
        keys = [*SHAPE_KEYS, "encoder_layers"] if saved["encoder"] == self.encoder else SHAPE_KEYS
        defaults = Config()
        inherited_keys = [key for key in keys if getattr(self, key) == getattr(defaults, key)]
        return self.copy_with(**{key: saved[key] for key in inherited_keys if key in saved})

    def validate_built_in_keys(self) -> None:
        """A built-in scorer has no extra arguments, so this runs before PyTorch is imported."""
        if self.architecture.lower() in BUILT_IN_ARCHITECTURES:
            self.validate_keys([])

    def validate_keys(self, arguments: list[str]) -> None:
        for key in self.model_extra or {}:
            if key not in arguments:
                suggestion = suggest_match(key, [*Config.model_fields, *arguments])
                raise HeadwiseError(f"unknown config key {key!r}.{suggestion}")

    @field_validator("transformer_activation", "precision", mode="before")
    @classmethod
    def _normalize_case(cls, value: Any) -> str:
        return str(value).lower()

    @field_validator("encoder", "treebank", "dev_treebank", mode="before")
    @classmethod
    def _convert_paths(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [cls._convert_paths(item) for item in value]
        return str(value) if isinstance(value, Path) else value

    @field_validator("betas", mode="before")
    @classmethod
    def _parse_pair(cls, value: Any) -> Any:
        return value.strip("()[] ").split(",") if isinstance(value, str) else value

    @field_validator("treebank", "dev_treebank", mode="before")
    @classmethod
    def _parse_treebanks(cls, value: Any) -> Any:
        if not isinstance(value, str) or "," not in value or Path(value).expanduser().exists():
            return value
        return _split_list(value)

    @field_validator("more_encoders", mode="before")
    @classmethod
    def _parse_list(cls, value: Any) -> Any:
        return _split_list(value) if isinstance(value, str) else value

    @field_validator("tasks", mode="before")
    @classmethod
    def _parse_tasks(cls, value: Any) -> Any:
        items = _split_list(value) if isinstance(value, str) else value
        names = [str(name).lower() for name in items if str(name).lower() != "none"]
        for name in names:
            if name not in (*TASKS, "all"):
                raise ValueError(
                    f"expected all, none, or some of {', '.join(TASKS)}, but found {name}"
                )
        return [task for task in TASKS if task in names or "all" in names]

    @field_validator("cuda_device")
    @classmethod
    def _parse_device(cls, value: str) -> str:
        value = value.lower().removeprefix("cuda:")
        if value != "cpu" and not value.isdecimal():
            raise ValueError("expected the index of one GPU, or cpu")
        return value

    @model_validator(mode="after")
    def _validate_parameter_count(self) -> Self:
        mlp_parameters = 2 * self.mlp_layers * self.mlp_dim**2
        context_parameters = 8 * self.context_layers * self.context_dim**2
        if mlp_parameters + context_parameters > MAX_PARAMETERS:
            raise ValueError(
                f"mlp_dim={self.mlp_dim}, mlp_layers={self.mlp_layers}, "
                f"context_dim={self.context_dim} and context_layers={self.context_layers} "
                f"exceed the limit of {MAX_PARAMETERS:,} parameters"
            )
        return self


def locate_run(run: str | Path) -> Path:
    """A run that ships with the package is used unless a directory has its name."""
    path = Path(run).expanduser()
    if str(run) in SHIPPED_RUNS and not path.exists():
        return PRETRAINED_DIRECTORY / path
    return path


def _read_saved_config(run_directory: Path) -> dict[str, Any]:
    """Return {} if it cannot be read. Loading the weights then reports the cause."""
    for path in (run_directory / "model/model.json", run_directory / "model.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            return dict(json.loads(path.read_bytes())["config"])
    return {}


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in NULL_STRINGS)


def read_settings(path: str | Path | None, overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge the file's values and `overrides`. On resume, the run's values replace the file's."""
    file_values = read_yaml(Path(path)) if path else {}
    values = file_values | overrides
    if is_null(values.get("resume")):
        return values

    run_values = read_yaml(Path(str(values["resume"])).expanduser() / "config.yml")
    run_values.pop("trust_code", None)  # a run must not be able to declare itself trusted
    retained_keys = values.keys() & {"resume", "cuda_device", "trust_code"}
    retained_values = {key: values[key] for key in retained_keys}
    resumed_values = run_values | retained_values | overrides
    requested = Config.from_values(file_values).model_dump(exclude_unset=True)
    effective = Config.from_values(resumed_values).model_dump()
    conflicts = [key for key in requested if requested[key] not in (effective.get(key), None)]
    if ignored := [key for key in conflicts if key in run_values]:
        logger.warning(f"A resumed run ignores these keys of {path}: {', '.join(ignored)}.")
    return resumed_values


def read_yaml(path: Path) -> dict[str, Any]:
    """Return every value as a string for pydantic to parse, since YAML misreads 1e-3 and 010."""
    text = read_text(path, MAX_FILE_LENGTH).replace("\xa0", " ")  # as pasted from a web page
    try:
        _validate_nesting(text, path)
        values = yaml.load(text, yaml.BaseLoader)
        tree = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise HeadwiseError(f"{path} is not valid YAML: {error}") from None
    if tree is None or not values:
        return {}
    if not isinstance(values, dict):
        raise HeadwiseError(
            f"{path} must have lines like `epochs: 3`, with a space after the colon."
        )
    keys = [key.value for key, _ in tree.value]
    for key in values:
        if keys.count(key) > 1:
            raise HeadwiseError(f"{path} sets {key} more than once.")
    return values


def _validate_nesting(text: str, path: Path) -> None:
    """Lists of aliases to lists grow exponentially, and deep brackets overflow the stack."""
    depth = 0
    list_anchors = set()
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
            list_anchors.add(event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        is_list_alias = isinstance(event, yaml.AliasEvent) and event.anchor in list_anchors
        if depth > 3 or (is_list_alias and depth > 1):
            raise HeadwiseError(f"{path} has nested lists, which no key accepts.")


def _split_list(value: str) -> list[str]:
    return [name.strip("'\" ") for name in value.strip("[] ").split(",") if name.strip()]


def _parse_literal(value: Any) -> Any:
    """A constructor argument has no field that declares its type, so "100" becomes a number."""
    if isinstance(value, list):
        return [_parse_literal(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return value
