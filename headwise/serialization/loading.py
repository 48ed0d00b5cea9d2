"""Build a ParserModel from a SavedModel, or initialize a new one with its weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

from headwise.architectures import SOURCE_FILE, ModelFactory, find_factory, instantiate_model
from headwise.config import BUILT_IN_ARCHITECTURES, Config
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.model.legacy_columns import create_column_heads
from headwise.model.parser_model import ParserModel
from headwise.model.precision import enable_mixed_precision
from headwise.segmenter.trained import Segmenter
from headwise.serialization.migrations import Committee, extract_committee_member
from headwise.serialization.probe import validate_probe
from headwise.serialization.saved_model import SavedModel, read_ensemble_metadata
from headwise.serialization.weights import Weights, load_weights
from headwise.system.errors import HeadwiseError
from headwise.system.files import resolve_directory
from headwise.system.precision import resolve_precision
from headwise.system.randomness import fork_rng
from headwise.trees.sentence import Sentence


def open_encoders(
    names: Sequence[str | Path], models: list[SavedModel]
) -> list[PretrainedCheckpoint]:
    """Open the encoders that the user names. Each must be the encoder of one of `models`."""
    encoders = [PretrainedCheckpoint(str(name)) for name in names]
    sources = [source for model in models for source in model.metadata.sources]
    for encoder in encoders:
        if not any(source.matches(encoder) for source in sources):
            raise HeadwiseError(f"{encoder.name} is not the encoder that the run was trained on.")
    return encoders


def locate_encoders(
    saved: SavedModel, candidates: Sequence[PretrainedCheckpoint]
) -> tuple[Config, SubwordTokenizer]:
    """Return the config with local encoder directories, which any from_pretrained call accepts."""
    pairs = zip(saved.metadata.sources, saved.config.encoders, strict=True)
    encoders = [source.locate_encoder(name, candidates) for source, name in pairs]
    for encoder in encoders:
        encoder.fetch_weights()
    directories = [str(encoder.directory) for encoder in encoders]
    config = saved.config.copy_with(encoder=directories[0], more_encoders=directories[1:])
    return config, SubwordTokenizer(encoders[0], saved.metadata.space_before_words)


def build_scorer(saved: SavedModel, config: Config, trust_code: bool) -> nn.Module:
    with fork_rng(config.seed):
        factory = _import_factory(saved, trust_code)
        if config.more_encoders:
            return Committee(factory, config)
        return instantiate_model(factory, config)


def load_parser_model(
    saved: SavedModel,
    config: Config,
    scorer: nn.Module,
    tokenizer: SubwordTokenizer,
    device: torch.device,
) -> ParserModel:
    parser = ParserModel(scorer, tokenizer, device)
    with _translate_mismatch_errors(saved):
        _validate_encoders(saved, parser)
        load_weights(scorer, Weights(saved.scorer_weights, saved.metadata.pretrained))
        validate_probe(parser, saved.metadata.scorer_probe)
        if saved.metadata.columns:
            with fork_rng():
                parser.columns = create_column_heads(saved.metadata.columns, dropout=0).to(device)
            load_weights(parser.columns, Weights(saved.column_weights, {}))
    dtype = resolve_precision(config.precision, device, config.batchsize).scorer_dtype
    examples = parser.examples([Sentence(["a"] * 4)])  # 6 subwords, so the batch is padded
    enable_mixed_precision(parser, dtype, examples, config.batchsize, is_training=False)
    return parser.eval()


def load_segmenter(
    saved: SavedModel, config: Config, tokenizer: SubwordTokenizer, device: torch.device
) -> Segmenter:
    assert saved.metadata.segmenter
    with fork_rng(), _translate_mismatch_errors(saved):
        segmenter = Segmenter(saved.metadata.segmenter, config, tokenizer, device)
        load_weights(segmenter.tagger, Weights(saved.segmenter_weights, {}))
    return segmenter


def initialize_weights(parser: ParserModel, saved: SavedModel, config: Config) -> None:
    """Copy the weights into a model of the same shape, which may fine-tune more layers."""
    saved = extract_committee_member(saved, parser)
    metadata = saved.metadata
    with _translate_mismatch_errors(saved):
        if saved.config.transformer_activation != config.transformer_activation:
            raise ValueError(
                "transformer_activation mismatch: the saved model has "
                f"{saved.config.transformer_activation}, the config has "
                f"{config.transformer_activation}"
            )
        if not metadata.sources[0].matches(parser.tokenizer.pretrained):
            raise ValueError(f"encoder mismatch: the saved model's is not {config.encoder}")
        _validate_encoders(saved, parser)

        frozen_prefixes = tuple(
            f"{attribute}.tuned.{i}."
            for attribute, encoder in metadata.encoders.items()
            for i in range(encoder.layers - encoder.tuned)
        )
        newly_tuned = [n for n in parser.scorer.state_dict() if n.startswith(frozen_prefixes)]
        weights = Weights(saved.scorer_weights, metadata.pretrained)
        load_weights(parser.scorer, weights, optional_names=newly_tuned)
    if parser.columns and metadata.columns:
        parser.columns.transfer_weights(metadata.columns, saved.column_weights)


def _import_factory(saved: SavedModel, trust_code: bool) -> ModelFactory:
    code = saved.metadata.code
    if code is None:
        raise HeadwiseError(
            f"{saved.directory} holds a {saved.metadata.class_name}, which cannot be rebuilt from "
            "a file and the run's settings. Build it in Python, and pass it: "
            "Parser.load(run, model=...)."
        )
    if code.lower() in BUILT_IN_ARCHITECTURES:
        return find_factory(code)[0]

    file_name, _, factory_name = code.rpartition(":")
    original = _locate_original_file(saved, Path(file_name))
    path = original if saved.source is None else resolve_directory(saved.directory) / SOURCE_FILE
    if not trust_code:
        raise HeadwiseError(
            f"loading {saved.metadata.class_name} runs the code in {path}. If you trust that file, "
            "pass --trust_code, or trust_code=True in Python."
        )
    try:
        return find_factory(f"{original}:{factory_name}", saved_copy=path)[0]
    except ModuleNotFoundError as error:
        raise HeadwiseError(
            f"{path} imports {error.name}, which is neither installed nor in {original.parent}."
        ) from None


def _locate_original_file(saved: SavedModel, path: Path) -> Path:
    """Return where the scorer's file is now. The project may have moved since training."""
    if saved.metadata.import_directory:
        path = Path(saved.metadata.import_directory, path.name)
    configured_path = Path(saved.config.architecture.rpartition(":")[0]).expanduser()
    for candidate in (path, configured_path):
        if candidate.is_file():
            return candidate.absolute()
    return path if path.parent.is_dir() else Path(path.name).absolute()


def _validate_encoders(saved: SavedModel, parser: ParserModel) -> None:
    metadata = saved.metadata
    for attribute, encoder in parser.encoders.items():
        if attribute not in metadata.encoders:
            raise ValueError(f"the saved model has no Encoder at {attribute}")
        saved_layers = metadata.encoders[attribute].layers
        if saved_layers != encoder.layers:
            raise ValueError(
                f"encoder_layers mismatch: the saved model has {saved_layers}, "
                f"the config has {encoder.layers}"
            )
        if not any(source.matches(encoder.pretrained) for source in metadata.sources):
            name = encoder.pretrained.name
            raise ValueError(f"encoder mismatch: the saved model's is not {name}")


@contextmanager
def _translate_mismatch_errors(saved: SavedModel) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise HeadwiseError(
            f"cannot load {saved.directory}: {error}. The run's settings are in its config.yml."
        ) from None


def select_temperature(saved_models: list[SavedModel]) -> float:
    """Return the one that was fitted to exactly these models, or else the mean of theirs."""
    directories = {saved.directory for saved in saved_models}
    parent, *other_parents = {directory.parent for directory in directories}
    metadata = read_ensemble_metadata(parent)
    if metadata and not other_parents and metadata.member_count == len(directories):
        return metadata.temperature
    return fmean(saved.metadata.temperature for saved in saved_models)
