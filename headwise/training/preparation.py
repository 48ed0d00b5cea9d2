"""Turn a scorer into a checked ParserModel with column heads, and describe it for saving."""

import ast
import logging
from pathlib import Path

import torch

from headwise.architectures import (
    BuildRecord,
    ScorerSource,
    get_build_record,
    get_built_in_name,
    get_setting_parameters,
)
from headwise.checks.diagnostics import Diagnostic
from headwise.checks.scorer_checks import ScorerChecker
from headwise.config import Config
from headwise.data.treebanks import Treebank
from headwise.encoder.batches import Example
from headwise.model.legacy_columns import create_column_heads
from headwise.model.parser_model import ParserModel
from headwise.model.precision import enable_mixed_precision
from headwise.model.vocabulary import LabelVocabulary
from headwise.serialization.encoder_source import EncoderSource
from headwise.serialization.migrations import FORMAT
from headwise.serialization.saved_model import EncoderLayers, ModelMetadata, SavedModel
from headwise.system.errors import HeadwiseError
from headwise.system.precision import resolve_precision
from headwise.training.config_inference import infer_config
from headwise.training.settings import (
    Settings,
    get_effective_settings,
    log_ignored_settings,
    remove_local_paths,
)

logger = logging.getLogger(__name__)

SHIPPED_MODULES = {
    *("headwise", "min_train", "self_train", "train_ensemble", "mst"),
    *("simplemodel", "biaffine", "disentangled"),
}


def validate_scorer(
    parser: ParserModel, config: Config, examples: list[Example], pretrained_checksums: set[str]
) -> tuple[Settings, BuildRecord | None]:
    """Run the quick checks. Return the effective settings, and the record if it can be rebuilt."""
    record = get_build_record(parser.scorer, config.copy_with(more_encoders=[]))
    name = record.factory.__name__
    config.validate_keys(list(get_setting_parameters(record.factory)))
    _validate_same_encoder(parser)

    reconstructed = infer_config(parser.scorer, record)
    second_instance = reconstructed.model if reconstructed else None
    is_rebuildable = reconstructed is not None
    checker = ScorerChecker(parser, second_instance, examples, config.batchsize)
    for diagnostic in checker.run_checks(pretrained_checksums):
        _report_diagnostic(diagnostic, name)
        if diagnostic.check == "reopening" and diagnostic.level != "ok":
            is_rebuildable = False

    settings = get_effective_settings(config, parser.scorer, record, reconstructed)
    log_ignored_settings(config, settings)
    return settings, record if is_rebuildable else None


def configure_precision(parser: ParserModel, config: Config, examples: list[Example]) -> None:
    dtype = resolve_precision(config.precision, parser.device, config.batchsize).scorer_dtype
    if error := enable_mixed_precision(parser, dtype, examples, config.batchsize, is_training=True):
        name = type(parser.scorer).__name__
        logger.warning(f"Note: {name} runs in fp32, because mixed precision fails: {error}")


def add_column_heads(
    parser: ParserModel,
    config: Config,
    treebank: Treebank,
    settings: Settings,
    vocabulary: LabelVocabulary | None,
    initial_model: SavedModel | None,
) -> None:
    """A resumed run passes its `vocabulary`, since another release may derive other classes."""
    with torch.no_grad():
        states = parser(parser.batch(parser.examples(treebank.train[:1]))).states
    torch.manual_seed(config.seed)
    if states is None:
        return
    if vocabulary is None:
        vocabulary = LabelVocabulary.from_trees(treebank.train, config.tasks, states.shape[2])
        if initial_model and initial_model.metadata.columns:  # so that its embeddings carry over
            vocabulary.spelling_buckets = initial_model.metadata.columns.spelling_buckets
    if vocabulary.classes:
        parser.columns = create_column_heads(vocabulary, settings["dropout"]).to(parser.device)
        if parser.columns.identifier:
            parser.columns.identifier.fit_counts(treebank.train)


def describe_model(
    parser: ParserModel, treebank: Treebank, settings: Settings, record: BuildRecord | None
) -> ModelMetadata:
    """Return the metadata with placeholders for the fields that depend on the epoch."""
    source = record.source if record else None
    code = get_built_in_name(record.factory) if record else None
    if record and source:
        code = f"{source.path.name}:{record.factory_name}"
    return ModelMetadata(
        format=FORMAT,
        class_name=type(parser.scorer).__name__,
        code=code,
        has_source=source is not None,
        import_directory=_find_import_directory(source) if source else None,
        config=remove_local_paths(settings),
        sources=[EncoderSource.from_pretrained(parser.tokenizer.pretrained)],
        encoders={
            attribute: EncoderLayers(layers=encoder.layers, tuned=encoder.finetune_layers)
            for attribute, encoder in parser.encoders.items()
        },
        space_before_words=parser.tokenizer.space_before_words,
        columns=parser.columns.vocabulary if parser.columns else None,
        treebank=treebank.source,
        pretrained={},
        segmenter=None,
        temperature=1,
        metrics={},
        scorer_probe=None,
    )


def _find_import_directory(source: ScorerSource) -> str | None:
    """Return the file's directory if it imports a module from there that headwise does not ship."""
    module_names = set()
    for node in ast.walk(ast.parse(source.content)):
        if isinstance(node, ast.Import):
            module_names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            module_names.add(node.module)
    directory = source.path.parent
    for name in {name.partition(".")[0] for name in module_names} - SHIPPED_MODULES:
        if Path(directory, f"{name}.py").exists() or Path(directory, name).is_dir():
            return str(directory)
    return None


def _report_diagnostic(diagnostic: Diagnostic, name: str) -> None:
    if diagnostic.level == "fatal":
        raise HeadwiseError(f"in {name}, {diagnostic.message}")
    if diagnostic.level == "fault":
        logger.warning(f"Warning: in {name}, {diagnostic.message}")
    if diagnostic.level == "hint":
        logger.warning(f"Hint: in {name}, {diagnostic.message}")


def _validate_same_encoder(parser: ParserModel) -> None:
    expected = parser.tokenizer.pretrained
    for encoder in parser.encoders.values():
        if encoder.pretrained.revision != expected.revision:
            raise HeadwiseError(
                f"encoder mismatch: the model has {encoder.pretrained.name}, the config has "
                f"{expected.name}. Pass the same config to the model and to train()."
            )
