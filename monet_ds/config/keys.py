"""The keys of a config class, each with the docstring that follows it in the source."""

import ast
import functools
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

NAME = "NAME"
"""In a key, where the user chooses one."""


class Key(NamedTuple):
    path: tuple[str, ...]
    field: FieldInfo
    meaning: str
    """Markdown, with links to the pages in docs/."""
    section: type[BaseModel] | None
    """Of the keys beneath it."""


def keys_of(schema: type[BaseModel], parent: tuple[str, ...] = ()) -> Iterator[Key]:
    """Each section is followed by its keys."""
    for name, field in schema.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        section = next(
            (each for each in kinds if isinstance(each, type) and issubclass(each, BaseModel)), None
        )
        yield Key(path := (*parent, name), field, meaning_of(schema, name), section)
        if section:
            yield from keys_of(section, (*path, NAME) if get_origin(field.annotation) is dict else path)


def meaning_of(schema: type[BaseModel], name: str) -> str:
    inherited = (_docstrings(each).get(name) for each in schema.__mro__ if issubclass(each, BaseModel))
    return schema.model_fields[name].description or next(filter(None, inherited), "")


def without_links(meaning: str) -> str:
    return re.sub(r"\[([^]`]*|`[^]]*`)\]\([\w./#-]+\)", r"\1", meaning)


@functools.cache
def _docstrings(schema: type[BaseModel]) -> Mapping[str, str]:
    """pydantic can read them too, but would do so at every start."""
    try:
        source = inspect.getsource(schema) if schema is not BaseModel else ""
        classes: Any = ast.parse(source).body
    except (OSError, SyntaxError):  # a user's class without a file, or inside a function
        return {}
    return {
        ast.unparse(key.target): " ".join(after.value.value.split())
        for key, after in itertools.pairwise(classes[0].body if classes else ())
        if isinstance(key, ast.AnnAssign)
        and isinstance(after, ast.Expr)
        and isinstance(after.value, ast.Constant)
        and isinstance(after.value.value, str)
    }
