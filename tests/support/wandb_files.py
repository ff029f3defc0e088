"""Reads what W&B's real client writes when it is offline."""

from wandb.proto.wandb_internal_pb2 import Record


def wandb_records(path):
    """A .wandb file is a LevelDB log."""
    content, place, pending = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 2**15) and left < 7:
            place += left
            continue
        size, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        pending, place = pending + content[place + 7 :][:size], place + 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(pending)
            pending = b""
