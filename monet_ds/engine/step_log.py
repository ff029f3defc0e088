"""Writing records in their order, and a step's only once its slower figures are there."""

from monet_ds import distributed
from monet_ds.engine.recipe import Later
from monet_ds.engine.totals import Record, prefixed
from monet_ds.engine.tracking import Trackers
from monet_ds.run_folder import RunFolder


class StepLog:
    def __init__(self, folder: RunFolder, trackers: Trackers) -> None:
        self._folder, self._trackers = folder, trackers
        self._waiting: tuple[Record, Later] | None = None

    def write(self, record: Record, later: Later | None = None) -> None:
        """With `later`, the record waits for the next one, or for `flush`."""
        self.flush()
        if later:
            self._waiting = record, later
        elif distributed.rank() == 0:
            self._folder.log(record)
            self._trackers.log(record)

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting:
            record, later = waiting
            self.write(record | prefixed("train", later()))
