"""`headwise check` on a directory of submissions."""

import csv
from pathlib import Path

import pytest
from conftest import ROOT, CommandFailed, run_python, write_config

from headwise.checks.discovery import resolve_scorer

SUBMISSIONS = {
    "a.py": (ROOT / "biaffine.py").read_text("utf-8").replace("BiaffineParsingModel", "Mine"),
    "=b.py": (ROOT / "simplemodel.py").read_text("utf-8"),
    "crash.py": "import os\nos.abort()",
    "exit.py": "raise SystemExit(3)",
    "syntax.py": "class (",
    "shape.py": (ROOT / "simplemodel.py").read_text().replace("return scores", "return scores[0]"),
}


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("simplemodel", "MlpParsingModel"),
        ("biaffine", "BiaffineParsingModel"),
        ("disentangled", "DisentangledParsingModel"),
    ],
)
def test_scorer_discovery(name, expected):
    source = (ROOT / f"{name}.py").read_text("utf-8")
    Path("mine.py").write_text(source + "\nclass Unused(nn.Linear): pass", "utf-8")
    assert resolve_scorer("mine.py")[0] == f"mine.py:{expected}"


def test_grades_table(config):
    write_config(config.copy_with(mlp_dim=200))
    for name, source in SUBMISSIONS.items():
        Path(name).write_text(source, "utf-8")
    result = run_python("-m", "headwise", "check", *SUBMISSIONS, "--trial", "-o", "grades.csv")
    assert (result.returncode, result.stderr) == (1, "")

    rows = read_rows("grades.csv")
    assert list(rows) == ["a.py", "'=b.py", "crash.py", "exit.py", "syntax.py", "shape.py"]
    assert [row["result"] for row in rows.values()] == ["ok"] * 2 + ["error"] * 3 + ["fault"]
    biaffine, mlp = rows["a.py"], rows["'=b.py"]
    assert (biaffine["class"], biaffine["symmetric"], mlp["symmetric"]) == ("Mine", "no", "yes")
    assert "biaffine.U1 (200, 200)" in biaffine["weights"]
    assert biaffine["uas"] == biaffine["biaffine_uas"] != mlp["uas"] == mlp["mlp_uas"]
    assert (rows["shape.py"]["shape"], rows["shape.py"]["fit"]) == ("fault", "skipped")


def test_hanging_submission():
    Path("hang.py").write_text("while True: pass")
    result = run_python("-m", "headwise", "check", "hang.py", "--timeout=1", "-o", "grades.csv")
    assert result.returncode == 1
    assert read_rows("grades.csv")["hang.py"]["result"] == "timeout"


def test_output_must_be_a_table(run_cli):
    Path("a.py").write_text("# a submission")
    with pytest.raises(CommandFailed, match="-o must end in"):
        run_cli("check", "b.py", "-o", "a.py")
