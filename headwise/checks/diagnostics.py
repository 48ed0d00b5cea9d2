"""The result of a check. This module does not import PyTorch."""

from typing import Literal, NamedTuple

CHECKS = {  # in output order, each with what it means to pass
    "device": "it names no device",
    "shape": "it returns (bs, seqlen, seqlen)",
    "tensors": "every tensor is a parameter or a buffer",
    "initial weights": "every parameter is initialized, and the first scores are moderate",
    "gradients": "every parameter gets a gradient",
    "idle weights": "every weight can change a word's choice of head",
    "softmax": "it returns raw scores",
    "independence": "a sentence's scores depend on nothing else in its batch",
    "reopening": "it gives the same scores after saving and loading",
    "fit": "it can overfit ten sentences",
}


class Diagnostic(NamedTuple):
    """A fatal diagnostic stops training. A fatal one or a fault fails `headwise check`."""

    check: str
    level: Literal["fatal", "fault", "hint", "skipped", "ok"]
    message: str

    @property
    def is_failure(self) -> bool:
        return self.level in ("fatal", "fault")


def complete_check(check: str, diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """Return the diagnostics of a check that has run, or an "ok" if there are none."""
    return diagnostics or [Diagnostic(check, "ok", CHECKS[check])]


def sort_diagnostics(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """Order by CHECKS, and mark each check without a diagnostic as skipped."""
    ordered: list[Diagnostic] = []
    for check in CHECKS:
        matching = [diagnostic for diagnostic in diagnostics if diagnostic.check == check]
        problems = [diagnostic for diagnostic in matching if diagnostic.level != "ok"]
        skipped = Diagnostic(check, "skipped", "it cannot run until the faults are fixed")
        ordered += dict.fromkeys(problems or matching or [skipped])  # removes duplicates
    return ordered
