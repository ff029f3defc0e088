"""Sends metrics from rank 0 to Weights & Biases and TensorBoard.

Once a run has started, a tracker's failure does not end it.
"""

import importlib.util
import json
import netrc
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from monet_ds import distributed
from monet_ds.config.schema import RunConfig, WandbSection
from monet_ds.engine.recipe import DeferredMetrics
from monet_ds.engine.run_folder import RunFolder
from monet_ds.engine.totals import Record, prefixed
from monet_ds.utils.errors import UserError
from monet_ds.utils.progress import say
from monet_ds.utils.rank_log import rank_log

_SECONDS_TO_CLOSE_AFTER_FAILURE = 3
_WANDB_REMEDY = "Run `wandb login`, set WANDB_MODE=offline, or set tracking.wandb=null."


class _Tracker(Protocol):
    name: str

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def log_table(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None: ...

    def close(self, has_failed: bool) -> None: ...


def check_tracking(config: RunConfig) -> None:
    if config.tracking.tensorboard and not config.debug and not importlib.util.find_spec("tensorboard"):
        raise UserError("tracking.tensorboard needs TensorBoard. Run: pip install 'monet-ds[tensorboard]'")


def warn_without_login(config: RunConfig) -> None:
    """Warns if no W&B key is found. It is not an error, since W&B also reads its settings elsewhere."""
    has_key = any(os.environ.get(f"WANDB_{name}") for name in ("API_KEY", "IDENTITY_TOKEN_FILE", "MODE"))
    if config.tracking.wandb and not config.debug and not has_key:
        with suppress(OSError, netrc.NetrcParseError):
            has_key = "wandb" in str(netrc.netrc(os.environ.get("NETRC")))
        if not has_key:
            say(f"tracking.wandb is set, but no API key was found, so the job may fail. {_WANDB_REMEDY}")


class Trackers:
    def __init__(self, config: RunConfig, run_id: str, resumed_step: int | None) -> None:
        """Starts the configured trackers on rank 0. Every rank must call this."""
        self._open: list[_Tracker] = []

        def start() -> None:
            if config.tracking.wandb:
                self._open.append(_Wandb(config, config.tracking.wandb, run_id, resumed_step is not None))
            if config.tracking.tensorboard:
                self._open.append(_TensorBoard(config, resumed_step))

        if not config.debug:
            distributed.run_on_rank0(start)

    def log(self, record: Record) -> None:
        values = {key: value for key, value in record.items() if value is not None}
        step = int(values.pop("step"))
        self._for_each(lambda tracker: tracker.log(step, values))

    def log_table(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        self._for_each(lambda tracker: tracker.log_table(step, rows))

    def close(self, has_failed: bool) -> None:
        """Closes the trackers.

        After a failure it waits only briefly, since an upload can take minutes and the other ranks have not
        yet heard of the failure.
        """
        closing = threading.Thread(
            target=self._for_each, args=[lambda tracker: tracker.close(has_failed)], daemon=True
        )
        closing.start()
        closing.join(_SECONDS_TO_CLOSE_AFTER_FAILURE if has_failed else None)

    def _for_each(self, action: Callable[[_Tracker], None]) -> None:
        for tracker in list(self._open):
            try:
                action(tracker)
            except Exception as error:  # For example, a SIGTERM may have ended W&B's helper process.
                self._open.remove(tracker)
                say(
                    f"{tracker.name} has failed and is turned off. Metrics still go to metrics.jsonl. {error}"
                )
                with suppress(Exception):
                    tracker.close(has_failed=True)


class _Wandb:
    name = "Weights & Biases"

    def __init__(self, config: RunConfig, settings: WandbSection, run_id: str, is_resumed: bool) -> None:
        import wandb

        options: dict[str, Any] = {
            "id": run_id,
            "resume": "allow",
            "dir": config.run_dir,
            "project": settings.project,
            "entity": settings.entity,
            "name": settings.name or os.environ.get("WANDB_NAME") or "/".join(config.run_dir.parts[-2:]),
            "tags": settings.tags or None,
            "config": None if is_resumed else config.model_dump(mode="json"),
            "settings": wandb.Settings(console="off", quiet=True),
        }
        try:
            self._run = wandb.init(**options)
        except Exception as error:  # The error may come from the client, pydantic or the network.
            if not is_resumed:
                raise UserError(f"Weights & Biases did not start: {error}\n{_WANDB_REMEDY}") from error
            say(f"Weights & Biases did not start, so it logs offline. Upload with `wandb sync`. {error}")
            self._run = wandb.init(**options, mode="offline")
        # W&B's own step counter cannot go back, so it would drop the steps that a resumed run repeats.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def log_table(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        import wandb

        # A column may hold values of one type only.
        columns: list[Any] = list({key: None for row in rows for key in row})
        cells = [[str(row.get(key, "")) for key in columns] for row in rows]
        self._run.log({"step": step, "replies": wandb.Table(columns=columns, data=cells)})

    def close(self, has_failed: bool) -> None:
        import wandb

        try:
            self._run.finish(exit_code=int(has_failed))
        finally:
            # Otherwise W&B tries again at exit, and prints a traceback if its helper process is gone.
            wandb.teardown()


class _TensorBoard:
    name = "TensorBoard"

    def __init__(self, config: RunConfig, resumed_step: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        first_step = 0 if resumed_step is None else resumed_step + 1
        self._writer = SummaryWriter(config.run_dir / "tensorboard", purge_step=first_step, flush_secs=10)

    def log(self, step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)

    def log_table(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        # Markdown shows an indented line as it is.
        self._writer.add_text("replies", "\n".join(f"    {_as_line(row)}" for row in rows), step)

    def close(self, has_failed: bool) -> None:
        self._writer.close()


def _as_line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False, default=str)


class StepLog:
    """Writes records to metrics.jsonl and to the trackers, on rank 0."""

    def __init__(self, folder: RunFolder, trackers: Trackers) -> None:
        self._folder, self._trackers = folder, trackers
        self._pending: tuple[Record, DeferredMetrics] | None = None

    def write(self, record: Record, deferred: DeferredMetrics | None = None) -> None:
        """Logs a record. With `deferred`, the record is held back until the next `write` or `flush`."""
        self.flush()
        if deferred:
            self._pending = record, deferred
        elif distributed.rank() == 0:
            self._folder.log(record)
            self._trackers.log(record)

    def write_replies(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        """Sends sampled replies to the rank's log, to the trackers, and to `results/` for the report."""
        if rows and distributed.rank() == 0:
            for row in rows:
                rank_log.note(f"reply at step {step}: {_as_line(row)}")
            report = {"step": step, "generate": {}, "rows": rows}
            self._folder.write_replies(f"results/rollout-step-{step}.json", report)
            self._trackers.log_table(step, rows)

    def flush(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            record, deferred = pending
            self.write(record | prefixed("train", deferred()))
