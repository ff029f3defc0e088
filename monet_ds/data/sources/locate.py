"""The files that a source's paths stand for."""

import glob
from collections.abc import Sequence
from pathlib import Path

from monet_ds.config.data import SourceSection
from monet_ds.data.sources.folders import folder_files
from monet_ds.data.sources.hugging_face import SplitChoice, is_saved_dataset, loaded_files
from monet_ds.errors import UserError


def locate(source: SourceSection, usual_splits: Sequence[str]) -> list[Path]:
    choice = SplitChoice(source.subset, source.split, usual_splits)
    files = []
    for text in source.path:
        for path in _expand(Path(text)) if Path(text).is_absolute() else [Path(text)]:
            if not path.is_absolute():
                files += loaded_files(path, choice)
            elif path.is_dir():
                files += folder_files(path, choice)
            elif not path.is_file():
                raise UserError(f"{path} is not a regular file. Save its rows to one.")
            elif source.split or source.subset:
                raise UserError(f"{path} is a single file, so it has no split or subset. Remove that key.")
            else:
                files.append(path)
    return files


def _expand(path: Path) -> list[Path]:
    try:
        # What exists is taken literally, so a folder may have brackets in its name.
        start = next(place for place in (path, *path.parents) if place.exists())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if start == path:
        return [path]
    pattern = str(path.relative_to(start))
    if glob.escape(pattern) == pattern:
        raise UserError(f"Cannot read {path}: No such file or directory.")
    # Unlike Path.glob, this leaves out hidden files, such as the ._ files of macOS.
    found = [start / name for name in sorted(glob.glob(pattern, root_dir=start, recursive=True))]  # noqa: PTH207
    if matches := [match for match in found if not match.is_dir() or is_saved_dataset(match)]:
        return matches
    raise UserError(f"No file matches {path}.")
