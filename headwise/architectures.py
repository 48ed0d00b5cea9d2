"""Build the scorer that `architecture` names: a built-in one, or `file.py:Class`."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from headwise.config import BUILT_IN_ARCHITECTURES, Config
from headwise.system.errors import HeadwiseError, suggest_match
from headwise.system.files import resolve_directory
from headwise.system.logs import silence_transformers

ModelFactory = Callable[..., nn.Module]  # a class, or a function that returns a model
CONFIG_PARAMETER_NAMES = ("config", "cfg", "conf", "configuration", "settings", "args")
MODULE_PREFIX = "architecture_"  # so that a file named parser.py shadows no other module
SOURCE_FILE = "scorer.py"  # in a run's model/, the copy of the file that defines the scorer


class ScorerSource(NamedTuple):
    """The file that defines a factory, as it was when it was executed."""

    content: bytes
    path: Path  # of the original file, which may import modules next to it


class BuildRecord(NamedTuple):
    """What a model was built from."""

    factory: ModelFactory
    factory_name: str  # in its file
    config: Config
    source: ScorerSource | None  # None for a built-in scorer, or a class without a file


def build_model(config: Config) -> nn.Module:
    """Return a new edge scorer of `config.architecture`, initialized with `config.seed`.

    The arguments of its constructor are filled from `config`, by name.
    """
    if config.more_encoders:
        raise HeadwiseError(
            f"more_encoders={config.more_encoders} requires several models, and build_model builds "
            "one. In Python, call train_ensemble(config) from train_ensemble.py."
        )
    config = config.inherit_architecture()
    factory, source = find_factory(config.architecture, _find_resumed_source(config))
    config.validate_keys(list(get_setting_parameters(factory)))
    torch.manual_seed(config.seed)
    model = instantiate_model(factory, config)
    factory_name = config.architecture.rpartition(":")[2]
    vars(model)["_build_record"] = BuildRecord(factory, factory_name, config.copy_with(), source)
    return model


def get_build_record(model: nn.Module, config: Config) -> BuildRecord:
    """For a model that `build_model` did not build, `config` is only a first guess."""
    if record := vars(model).get("_build_record"):
        return record
    model_class = type(model)
    return BuildRecord(model_class, model_class.__name__, config, _read_class_source(model_class))


def instantiate_model(factory: ModelFactory, config: Config) -> nn.Module:
    with silence_transformers():
        scorer = factory(**bind_arguments(factory, config))
    if not isinstance(scorer, nn.Module):
        raise HeadwiseError(f"{config.architecture} must be a torch.nn.Module.")
    return scorer


def find_factory(
    architecture: str, saved_copy: Path | None = None
) -> tuple[ModelFactory, ScorerSource | None]:
    """Import what `architecture` names. `saved_copy` is executed in place of its file."""
    if architecture.lower() in BUILT_IN_ARCHITECTURES:
        return _import_built_in(architecture.lower()), None
    file_name, _, name = architecture.rpartition(":")
    path = Path(file_name).expanduser().absolute()
    if path.suffix != ".py":
        raise HeadwiseError(
            f"architecture must be {', '.join(BUILT_IN_ARCHITECTURES)} or a class such as "
            f"mymodel.py:MyModel, not {architecture!r}."
            f"{suggest_match(architecture, BUILT_IN_ARCHITECTURES)} To name a run, set run_name."
        )
    module, source = execute_file(path, saved_copy)
    if not callable(getattr(module, name, None)):
        raise HeadwiseError(
            f"{file_name} has no class {name!r}.{suggest_match(name, vars(module))}"
        )
    return getattr(module, name), source


def execute_file(
    original_path: Path, saved_copy: Path | None = None
) -> tuple[ModuleType, ScorerSource]:
    """Unlike an import, this uses no bytecode cache, which can miss a recent edit."""
    path = saved_copy or original_path
    if not path.is_file():
        raise HeadwiseError(f"architecture names {path}, which does not exist.")
    if str(original_path.parent) not in sys.path:
        sys.path.append(str(original_path.parent))
    source = ScorerSource(path.read_bytes(), original_path)
    module = ModuleType(MODULE_PREFIX + original_path.stem)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source.content, path, "exec"), vars(module))
    return module, source


def get_built_in_name(factory: ModelFactory) -> str | None:
    name_by_target = {target: name for name, target in BUILT_IN_ARCHITECTURES.items()}
    return name_by_target.get(f"{factory.__module__}:{factory.__qualname__}")


def get_setting_parameters(factory: ModelFactory) -> dict[str, inspect.Parameter]:
    """Return the parameters that are config keys: all except the one for the config itself."""
    parameters = _get_named_parameters(factory)
    return {name: p for name, p in parameters.items() if not _is_config_parameter(p)}


def bind_arguments(factory: ModelFactory, config: Config) -> dict[str, Any]:
    """Fill the arguments by name. One whose key is not set keeps its own default."""
    values = dict(config)
    parameters = _get_named_parameters(factory)
    arguments = {}
    for name, parameter in parameters.items():
        is_required = parameter.default is parameter.empty
        is_set = name in config.model_fields_set and values.get(name) is not None
        if _is_config_parameter(parameter):
            arguments[name] = config
        elif is_set or (is_required and name in values):
            arguments[name] = values[name]
        elif is_required and len(parameters) == 1 and parameter.annotation is parameter.empty:
            arguments[name] = config  # a single untyped parameter is the config, whatever its name
        elif is_required:
            raise HeadwiseError(
                f"{factory.__name__} requires the argument {name}. Give it a default, or a value "
                f"in config.yml or as --{name}. To receive the whole config, name it `config`."
            )
    return arguments


def _find_resumed_source(config: Config) -> Path | None:
    """Return the resumed run's copy of the scorer's file, if the original no longer equals it."""
    if not config.resume:
        return None
    saved_copy = resolve_directory(config.resume.expanduser() / "model") / SOURCE_FILE
    original = Path(config.architecture.rpartition(":")[0]).expanduser()
    if not saved_copy.is_file() or original.suffix != ".py":
        return None
    if original.is_file() and original.read_bytes() == saved_copy.read_bytes():
        return None
    if not config.trust_code:
        raise HeadwiseError(
            f"{original} is missing or has changed since {config.resume} was started, so resuming "
            f"runs the saved copy {saved_copy}. If you trust that file, add --trust_code."
        )
    return saved_copy


def _read_class_source(model_class: type) -> ScorerSource | None:
    """Return the file that defines `model_class`, if executing it defines the class again."""
    module = sys.modules.get(model_class.__module__)
    is_importable = getattr(module, model_class.__qualname__, None) is model_class
    path = Path(getattr(module, "__file__", None) or "").absolute()
    if get_built_in_name(model_class) or not is_importable:
        return None
    if path.suffix != ".py" or not path.is_file():  # as in a notebook
        return None
    content = path.read_bytes()
    if model_class.__module__ == "__main__" and b"__main__" not in content:
        return None  # executing a script without a __main__ guard would rerun all of it
    return ScorerSource(content, path)


def _import_built_in(name: str) -> ModelFactory:
    try:
        return pkgutil.resolve_name(BUILT_IN_ARCHITECTURES[name])
    except ModuleNotFoundError as error:
        if error.name not in ("biaffine", "disentangled"):  # a teacher may have removed these
            raise
        raise HeadwiseError(
            f"architecture {name} needs {error.name}.py, which is missing. "
            "Use mlp, or your own class: --architecture mymodel.py:MyModel."
        ) from None


def _get_named_parameters(factory: ModelFactory) -> dict[str, inspect.Parameter]:
    """Exclude *args and **kwargs."""
    parameters = inspect.signature(factory).parameters
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {name: p for name, p in parameters.items() if p.kind not in variadic_kinds}


def _is_config_parameter(parameter: inspect.Parameter) -> bool:
    return parameter.name in CONFIG_PARAMETER_NAMES or "Config" in str(parameter.annotation)
