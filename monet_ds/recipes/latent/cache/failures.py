"""The rows that `precompute` could not do. It goes on without them, and fails at its end."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from monet_ds import distributed
from monet_ds.data.rows import BrokenRow, DroppedRow
from monet_ds.errors import TrainingError
from monet_ds.files import write_text, writing
from monet_ds.recipes.latent.cache.rows import Row
from monet_ds.recipes.latent.cache.store import FAILURES_FILE

_MOST_SHOWN = 10


class Failures:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self._causes = rows, dict[str, str]()

    @contextmanager
    def noting(self, row: Row) -> Iterator[None]:
        try:
            yield
        except BrokenRow as error:
            self._causes[row.location] = str(error)
        except DroppedRow as reason:
            self._causes[row.location] = f"the row has {reason}"

    def report(self, folder: Path) -> None:
        """Those of all ranks, each of which must call this."""
        causes = {
            place: cause for own in distributed.from_every_rank(self._causes) for place, cause in own.items()
        }
        failed = [
            {"location": row.location, "key": row.id.key, "cause": causes[row.location]}
            for row in self._rows
            if row.location in causes
        ]
        listing = folder / FAILURES_FILE

        def record() -> None:
            with writing(listing):
                listing.unlink(missing_ok=True)
                if failed:
                    write_text(listing, "".join(json.dumps(each) + "\n" for each in failed))

        distributed.on_first_rank(record)
        if failed:
            lines = [f"{each['location']}: {each['cause']}" for each in failed[:_MOST_SHOWN]]
            raise TrainingError(
                "\n  ".join([f"{len(failed)} of {len(self._rows)} rows failed:", *lines])
                + f"\n{listing} lists them all. The others are saved. Mend or remove these, and start again."
            )
