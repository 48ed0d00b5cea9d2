"""Report to Weights & Biases: online if possible, and otherwise offline."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

from headwise.config import Config
from headwise.evaluation import analysis
from headwise.evaluation.curves import History
from headwise.system import distributed
from headwise.system.errors import format_command, summarize_error
from headwise.system.files import open_output
from headwise.system.reading import read_text
from headwise.training.settings import UNRECORDED_KEYS, Settings, get_run_name
from headwise.trees.drawing import draw_tree
from headwise.trees.sentence import Sentence

logger = logging.getLogger(__name__)

START_TIMEOUT = 10  # seconds
FINISH_TIMEOUT = 30

# The tracker of an enclosing ensemble or self-training run, if nested runs must share its W&B run.
_shared_tracker: ContextVar["Tracker | None"] = ContextVar("shared_tracker", default=None)


class Tracker:
    """A failure of W&B is logged, and never stops training.

    A sweep, or the user's own wandb.init(), allows only one W&B run. Nested runs then log to it
    under their directory's name, as in member-1/uas.
    """

    def __init__(self, settings: Settings, directory: Path, history: History) -> None:
        """A directory that was tracked before continues the same W&B run after `history`."""
        self.settings = settings
        self.directory = directory
        self.history = history
        self.wandb_run: Any = None
        self.is_owner = False  # whether this tracker started wandb_run
        self.prefix = ""
        self.stack = ExitStack()

    def __enter__(self) -> Self:
        if distributed.is_main_process():
            with self._suppress_errors():
                self._start_run()
        if self.is_owner and not self.wandb_run.offline:
            # Offline directories are synced one after another, so a replay would repeat rows.
            for row in self.history:
                if row["epoch"] >= self.wandb_run.step:  # the server has the earlier rows
                    self.log_epoch(row)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self.stack, self._suppress_errors():
            if self.is_owner:  # `with wandb_run` would print a traceback for every error
                self.wandb_run.finish(exit_code=1 if error_type else 0)

    def log_epoch(self, row: dict[str, float]) -> None:
        self.log_values(row, step=int(row["epoch"]) if self.is_owner else None)

    def log_values(self, values: dict[str, Any], step: int | None = None) -> None:
        if self.wandb_run:
            with self._suppress_errors():
                prefixed = {self.prefix + key: value for key, value in values.items()}
                self.wandb_run.log(prefixed, step=step, commit=True)

    def log_errors(self, gold: list[Sentence], predicted: list[Sentence]) -> None:
        """Log the error table. With `wandb_examples`, also draw one error of each type."""
        if not self.wandb_run:
            return
        import wandb

        outcomes = analysis.collect_outcomes(gold, predicted)
        rows = []
        for criterion, table in analysis.build_error_tables(outcomes).items():
            rows += [[criterion, group, *counts] for group, counts in table.items()]
        with self._suppress_errors():
            columns: list[Any] = ["by", "group", *analysis.ErrorCounts._fields]
            values: dict[str, Any] = {"errors": wandb.Table(columns, rows)}
            if self.settings["wandb_examples"]:
                values["trees"] = wandb.Html(_draw_examples(outcomes), inject=False)
            self.log_values(values)

    def _start_run(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # offline runs send telemetry too
        import wandb  # slow to import, and only the main process needs it

        if parent := _shared_tracker.get():
            self.wandb_run = parent.wandb_run
            self.prefix = f"{self.directory.relative_to(parent.directory).as_posix()}/"
        elif wandb.run:
            self.wandb_run = wandb.run
            existing_keys = wandb.run.config.keys()
            new_settings = {k: v for k, v in self.settings.items() if k not in existing_keys}
            wandb.run.config.update(new_settings)
        else:
            self._create_run()
        if not parent and (wandb.run or "WANDB_RUN_ID" in os.environ):
            self.stack.callback(_shared_tracker.reset, _shared_tracker.set(self))

        step_metric = f"{self.prefix}epoch"
        self.wandb_run.define_metric(step_metric, hidden=True)
        if self.is_owner or self.prefix:  # do not change the plots of the user's own metrics
            self.wandb_run.define_metric(f"{self.prefix}*", step_metric=step_metric)

    def _create_run(self) -> None:
        import wandb

        # Silencing is process-wide, and disables the prompt of wandb.login(), so undo it at exit.
        global_settings = wandb.setup().settings
        self.stack.callback(wandb.termsetup, global_settings, None)
        wandb.termsetup(wandb.Settings(silent=True), None)

        offline_reason = "as configured"
        try:
            needs_no_login = global_settings.mode in ("offline", "dryrun", "disabled")
            if needs_no_login or wandb.login(prompt=False, verify=False):
                self.wandb_run = self._initialize_wandb()
            else:
                offline_reason = "no login"
        except wandb.Error as error:
            offline_reason = summarize_error(error)
        self.wandb_run = self.wandb_run or self._initialize_wandb(mode="offline")
        self.is_owner = True

        if self.wandb_run.disabled:
            return
        if self.wandb_run.offline:
            logger.info(
                f"W&B is offline ({offline_reason}). To upload, run wandb login and then: "
                f"{self._format_sync_command()}"
            )
        else:
            logger.info(f"W&B: {self.wandb_run.url}")
        with open_output(self.directory / "wandb-id.txt") as file:
            file.write(f"{self.wandb_run.id}\n")

    def _initialize_wandb(self, **options: Any) -> Any:
        import wandb

        id_path = self.directory / "wandb-id.txt"
        if id_path.exists():
            options |= {"id": read_text(id_path).strip(), "resume": "allow"}
        settings = wandb.Settings(
            init_timeout=START_TIMEOUT,
            finish_timeout=FINISH_TIMEOUT,
            finish_timeout_raises=True,
            console="off",
            silent=True,
        )
        return wandb.init(
            project=self.settings["wandb_project"],
            name=get_run_name(self.settings),
            config=self.settings,
            settings=settings,
            reinit="create_new",
            **options,
        )

    def _format_sync_command(self) -> str:
        """Name this run's earlier offline directories too. wandb skips those that are synced."""
        current = Path(self.wandb_run.dir).parent
        earlier = sorted(current.parent.glob(f"offline-run-*-{self.wandb_run.id}"))
        flags = [] if self.wandb_run.offline else ["--include-online"]
        return format_command("wandb", "sync", *flags, *dict.fromkeys([*earlier, current]))

    @contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            advice = "Training continues without it."
            if self.wandb_run:
                advice = f"To upload later: {self._format_sync_command()}"
            logger.warning(f"W&B failed ({summarize_error(error)}). {advice}")


def track_group(config: Config, directory: Path, default_name: str) -> Tracker:
    """Return the tracker for the final metrics of an ensemble or of self-training."""
    settings = config.model_dump(mode="json", exclude=UNRECORDED_KEYS)
    settings["run_name"] = config.run_name or default_name
    return Tracker(settings, directory, [])


def _draw_examples(outcomes: list[analysis.Outcome]) -> str:
    examples = []
    for error_type in analysis.ATTACHMENTS:
        examples += analysis.select_examples(outcomes, error_type)[:1]
    drawings = [draw_tree(example.predicted, example.gold) for example in examples or outcomes[:1]]
    return "<meta charset=utf-8>" + "<br>".join(drawings)
