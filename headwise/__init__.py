"""The library under the training loop and the scorers: config, data, the encoder, saved models."""

import pkgutil
from typing import TYPE_CHECKING, Any

from headwise.config import Config
from headwise.system.errors import HeadwiseError
from headwise.system.logs import configure_logger

if TYPE_CHECKING:
    from headwise.encoder.encoder import Encoder
    from headwise.integrations.spacy_pipeline import load_spacy_pipeline
    from headwise.integrations.tables import to_dataframe
    from headwise.parser import Parser
    from headwise.trees.sentence import Sentence

__all__ = [
    "Config",
    "Encoder",
    "HeadwiseError",
    "Parser",
    "Sentence",
    "load_spacy_pipeline",
    "to_dataframe",
]
__version__ = "0.8.0"

# Imported lazily, so that --help does not import PyTorch.
_LAZY_MODULES = {
    "Encoder": "headwise.encoder.encoder",
    "Parser": "headwise.parser",
    "Sentence": "headwise.trees.sentence",
    "load_spacy_pipeline": "headwise.integrations.spacy_pipeline",
    "to_dataframe": "headwise.integrations.tables",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'headwise' has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_LAZY_MODULES[name]}:{name}")


configure_logger()
