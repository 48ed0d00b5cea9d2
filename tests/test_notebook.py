import json

from conftest import ROOT
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


def test_notebook_runs(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    outputs = {}
    for cell in json.loads((ROOT / "colab.ipynb").read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code" and cell["id"] != "install":
            result = shell.run_cell("".join(cell["source"]))
            result.raise_error()
            outputs[cell["id"]], _ = shell.display_formatter.format(result.result)
    assert "login" in outputs
    assert "image/png" in outputs["curves"]
    assert ">telescope<" in outputs["parse"]["image/svg+xml"]
    assert shell.user_ns["tree"].heads[:4] == [2, 0, 4, 2]
