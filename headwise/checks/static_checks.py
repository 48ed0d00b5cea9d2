"""Checks of a scorer's source code."""

import ast
import inspect
import textwrap
from typing import Any

from headwise.checks.diagnostics import Diagnostic, complete_check

LIBRARY_PACKAGES = ("torch", "transformers", "headwise", "builtins")


def check_device(factories: list[Any]) -> list[Diagnostic]:
    """Report each class or function in `factories`, or base class, that hard-codes CUDA."""
    diagnostics = []
    definitions = {base for factory in factories for base in getattr(factory, "__mro__", [factory])}
    for definition in definitions:
        if definition.__module__.partition(".")[0] in LIBRARY_PACKAGES:
            continue
        try:
            source = textwrap.dedent(inspect.getsource(definition))
            calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
        except (OSError, TypeError, SyntaxError):  # as for a class in a notebook
            message = f"the source of {definition.__name__} is not available"
            diagnostics.append(Diagnostic("device", "skipped", message))
            continue
        if "is_available" not in source and any(map(_is_cuda_call, calls)):
            message = (
                f"{definition.__name__} hard-codes CUDA, so it cannot run on a CPU or follow "
                "cuda_device. Training moves the model for you. For a new tensor, use x.device."
            )
            diagnostics.append(Diagnostic("device", "fault", message))
    return complete_check("device", diagnostics)


def _is_cuda_call(call: ast.Call) -> bool:
    if isinstance(call.func, ast.Attribute) and call.func.attr == "cuda":
        return True
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    constants = [str(node.value) for node in arguments if isinstance(node, ast.Constant)]
    return any(constant.partition(":")[0] == "cuda" for constant in constants)
