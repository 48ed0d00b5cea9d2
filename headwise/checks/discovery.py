"""Find the edge scorer among the classes of a file."""

import ast
import inspect
from pathlib import Path

from torch import nn

from headwise.architectures import ModelFactory, execute_file, find_factory
from headwise.system.errors import HeadwiseError


def resolve_scorer(name: str) -> tuple[str, ModelFactory]:
    """Return the `architecture` and the factory for an `architecture`, or for a bare file.py."""
    if not name.endswith(".py"):
        return name, find_factory(name)[0]
    module, source = execute_file(Path(name).expanduser().absolute())
    definitions = [n for n in ast.walk(ast.parse(source.content)) if isinstance(n, ast.ClassDef)]
    used_names = {  # as a layer or as a base of another class
        node.id
        for definition in definitions
        for node in ast.walk(definition)
        if isinstance(node, ast.Name) and node.id != definition.name
    }
    classes = {definition.name: vars(module).get(definition.name) for definition in definitions}
    candidates = {
        class_name: value
        for class_name, value in classes.items()
        if isinstance(value, type) and issubclass(value, nn.Module)
    }
    if not candidates:
        raise HeadwiseError(f"{name} defines no subclass of torch.nn.Module.")

    def rank_candidate(class_name: str) -> tuple[bool, bool]:
        parameters = inspect.signature(candidates[class_name].forward).parameters
        return class_name not in used_names, any("mask" in parameter for parameter in parameters)

    best_name = max(reversed(candidates), key=rank_candidate)  # the last one wins a tie
    return f"{name}:{best_name}", candidates[best_name]
