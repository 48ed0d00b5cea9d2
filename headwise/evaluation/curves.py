"""Draw learning curves."""

import json
import textwrap
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from headwise.config import is_null
from headwise.system.errors import HeadwiseError
from headwise.system.reading import read_text

History = list[dict[str, float]]  # the metrics of each epoch
MARKERS = "osD^vPX"
UNLABELLED_KEYS = ("architecture", "run_name", "cuda_device", "wandb_project", "wandb_examples")


class Panel(NamedTuple):
    key: str  # in metrics.jsonl
    title: str
    unit: str
    factor: float


PANELS = [
    Panel("train_loss", "Training loss", "cross-entropy per word", 1),
    Panel("root_accuracy", "Root accuracy on dev", "% of words", 100),
    Panel("uas", "UAS on dev", "% of words", 100),
    Panel("las", "LAS on dev", "% of words", 100),
]


def read_history(run: Path) -> History:
    """Return the rows of the run's metrics.jsonl, or [] if it has none."""
    path = run / "metrics.jsonl"
    if not path.exists():
        return []
    try:
        rows = [json.loads(line) for line in read_text(path).splitlines() if line.strip()]
        for row in rows:
            for key in ("epoch", "train_loss", "root_accuracy", "uas"):
                float(row[key])
    except (ValueError, KeyError, TypeError) as error:
        raise HeadwiseError(f"{path} is corrupt ({error!r}).") from None
    return rows


def make_run_labels(configs: list[dict[str, Any]], directories: list[str]) -> list[str]:
    """Label each run with its run_name, or else its architecture and the settings that differ."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)  # how many runs have each value
    for config in configs:
        for key, value in config.items():
            counts[key][str(value)] += 1
    differing = [key for key in counts if len(counts[key]) > 1 and key not in UNLABELLED_KEYS]

    labels = []
    for config, directory in zip(configs, directories, strict=True):
        name = str(config.get("architecture", directory)).rpartition(":")[2]
        keys = [key for key in differing if key in config]
        if len(differing) > 3:  # shorten the label: omit the values that most runs share
            keys = [key for key in keys if counts[key][str(config[key])] <= len(configs) / 2]
        if not is_null(config.get("run_name")):
            name = config["run_name"]
            keys = []
        settings = [f"{key} {_abbreviate_value(config[key])}" for key in keys]
        labels.append(", ".join([name, *settings]))
    pairs = zip(labels, directories, strict=True)
    return [
        f"{label} ({directory})" if labels.count(label) > 1 else label for label, directory in pairs
    ]


def draw_curves(
    runs: dict[str, History], title: str, file: Path | BinaryIO, image_format: str = "png"
) -> None:
    """Draw one line for each run, given its label and the rows of its metrics.jsonl."""
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator

    panels = [panel for panel in PANELS if any(panel.key in rows[0] for rows in runs.values())]
    legend = []
    for label, rows in runs.items():
        best = max(row["uas"] for row in rows)
        legend.append(textwrap.fill(f"{label}: best UAS {100 * best:.2f}", 38 * len(panels)))
    legend_height = 0.2 + 0.23 * sum(len(entry.splitlines()) for entry in legend)  # in inches
    height = 3.6 + legend_height

    figure = Figure(figsize=(3.5 * len(panels), height))
    bottom = (legend_height + 0.5) / height
    figure.subplots_adjust(left=0.07, right=0.98, bottom=bottom, top=1 - 0.65 / height, wspace=0.28)
    figure.suptitle(title, fontweight="bold", parse_math=False)
    all_axes = figure.subplots(1, len(panels))
    all_axes[2].sharey(all_axes[1])
    for axes, panel in zip(all_axes, panels, strict=True):
        for i, rows in enumerate(runs.values()):
            epochs = [row["epoch"] for row in rows if panel.key in row]
            values = [row[panel.key] * panel.factor for row in rows if panel.key in row]
            axes.plot(epochs, values, marker=MARKERS[i % len(MARKERS)], markersize=4)
        axes.set(title=panel.title, xlabel="epoch", ylabel=panel.unit)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    legend_box = figure.legend(all_axes[0].lines, legend, loc="lower center", frameon=False)
    for text in legend_box.get_texts():
        text.set_parse_math(False)
    figure.savefig(file, format=image_format, dpi=150)


def _abbreviate_value(value: Any) -> str:
    """Shorten a path to its last component."""
    if isinstance(value, list):
        return "+".join(map(_abbreviate_value, value)) or "none"
    return Path(str(value)).name or "none"
