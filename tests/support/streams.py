"""Rows and streams for the tests of the data stream."""

import json
import threading

from monet_ds.data import DataStream


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(name, count):
    """Rows of uneven length, in three kinds."""
    return [
        {"id": f"{name}{n}", "kind": "xyz"[n * n % 7 % 3], "text": "w" * (n * 37 % 50)} for n in range(count)
    ]


def write_sources(folder, **counts):
    return {name: write_jsonl(folder / f"{name}.jsonl", numbered(name, n)) for name, n in counts.items()}


def weighted(paths, **weights):
    return {name: {"path": paths[name], "weight": weight} for name, weight in weights.items()}


def batch_ids(batches):
    return [[row and row["id"] for row in batch.rows] for batch in batches]


def ids(batches):
    return [name for batch in batch_ids(batches) for name in batch]


def read_all(sources, **options):
    """Every kept row, in the files' order."""
    stream = DataStream(sources, batch_size=64, shuffle=False, **options)
    return [row for batch in stream for row in batch.rows]


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name == "monet-ds-prefetch"]
