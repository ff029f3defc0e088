"""The keys of the data stream. docs/data.md describes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    WrapSerializer,
    field_validator,
    model_validator,
)

from monet_ds.config.fields import DataPaths, Fraction, LocalPath, Section, as_list, data_path

UNNAMED = "train"
"""The name of a source that was given as bare paths."""
DEFAULT_MODALITY = "default"
OVERFIT_ROWS = 128

Split = Literal["eval", "test"]


class SourceSection(Section):
    path: DataPaths = Field(min_length=1)
    """One or more files, globs, folders or Hub names. They keep their order; a glob's matches are sorted."""
    weight: NonNegativeFloat | None = None
    """Its share of the rows drawn. By default its number of rows: give every source a weight, or none. At 0
    it is never opened."""
    modality: str = Field(default=DEFAULT_MODALITY, min_length=1)
    """Any name. A step holds rows of one modality."""
    split: str | None = None
    """Of a folder or a Hub dataset. By default the only one; else `train`, for `data.eval` `validation` or
    `test`, and for `data.test` `test`."""
    subset: str | None = None
    """What `datasets` calls a config."""


def _as_named_sources(value: Any, info: ValidationInfo) -> Any:
    """Paths, one source's keys, or sources by name."""
    if not isinstance(value, dict):
        paths = [data_path(path, info) for path in as_list(value)]
        return {UNNAMED: {"path": paths}} if paths else {}
    if "path" in value and not isinstance(value["path"], dict):
        return {UNNAMED: value}
    return {
        str(name): source if isinstance(source, dict) else {"path": source}
        for name, source in value.items()
        if source is not None
    }


def _as_written(sources: dict[str, SourceSection], dump: SerializerFunctionWrapHandler) -> Any:
    if not sources:
        return []
    is_bare = list(sources) == [UNNAMED] and sources[UNNAMED].model_fields_set == {"path"}
    return sources[UNNAMED].path if is_bare else dump(sources)


_Source = SourceSection | list[str] | str | None
Sources = Annotated[
    dict[str, SourceSection],
    BeforeValidator(_as_named_sources, json_schema_input_type=_Source | dict[str, _Source]),
    WrapSerializer(_as_written),
]


class BucketSection(Section):
    by_length: int | None = Field(default=None, ge=1, le=1000)
    """A step's rows come from one of this many ranges of length, which hold equal numbers of rows."""
    length_range: tuple[NonNegativeInt, PositiveInt] | None = None
    """`[shortest, longest]`, for ranges of equal widths instead. A length on an edge goes up."""
    by_key: str | None = Field(default=None, min_length=1)
    """A step's rows share this field, such as `metadata.dataset_name` or `images.0.size`. It may have 4,096
    values."""

    @model_validator(mode="after")
    def _range_is_usable(self) -> Self:
        if self.length_range and not self.by_length:
            raise ValueError("length_range needs by_length, the number of buckets")
        if self.length_range and self.length_range[0] >= self.length_range[1]:
            raise ValueError("length_range must be [shortest, longest]")
        return self


class StreamSection(Section):
    """What the stream needs, with or without a recipe."""

    train: Sources = {}
    """The rows to train on: a path, a list of paths, or [sources by name](data.md#sources)."""
    file_list: LocalPath | None = None
    """Or a [list of files](data.md#sources-from-two-lists)."""
    weight_list: LocalPath | None = None
    """That list's weights and modalities."""
    modality_weights: dict[str, NonNegativeFloat] = {}
    """Each modality's share of the steps, such as `{image: 3, audio: 1}`. One that is left out is unused. By
    default, the sum of its sources' weights."""
    mixing: Literal["weighted", "round_robin"] = "weighted"
    """How sources are drawn. `round_robin` takes them in turn, by name, and ignores their weights."""
    cycle: bool = True
    """A source that runs out starts again, so the weights always hold. If false it waits for the others, so
    each row comes once an epoch."""
    shuffle: bool = True
    """Each pass over a source has its own order, over all of its files."""
    skip_ratio: Fraction = 0.0
    """Leave out this share of a source's rows, chosen afresh on every pass."""
    max_samples: PositiveInt | None = None
    """End after this many rows, counted over all ranks."""
    holdout: PositiveFloat | None = None
    """A share below 1, or a number of rows, of each source, to score instead of `data.eval`."""
    buckets: BucketSection = Field(default_factory=BucketSection)
    """Which rows [may share a step](data.md#batching)."""
    max_broken_rows: NonNegativeInt = 0
    """Skip and count so many [malformed rows](data.md#bad-rows), and stop at one more."""
    max_failed_rows: NonNegativeInt = 100
    """Stop after so many rows that fail only when they are decoded."""
    workers: NonNegativeInt = 2
    """Threads on each rank that read and decode ahead. At 0 the loop does it."""
    prefetch: PositiveInt = 4
    """The most steps that a rank holds ahead, which bounds the memory."""
    index_dir: LocalPath | None = None
    """Where the [index](data-internals.md) lives. By default `~/.cache/monet-ds/index`, or under
    `XDG_CACHE_HOME`; if that cannot be written, in the temporary folder."""
    index_workers: PositiveInt | None = None
    """Processes that index, check and tokenise. By default the rank's share of the cores, up to 32."""

    def _names_rows(self) -> bool:
        return bool(self.train or self.file_list)

    @field_validator("holdout")
    @classmethod
    def _is_share_or_count(cls, value: float | None) -> float | None:
        if value is not None and value > 1 and value % 1:
            raise ValueError("expected a share below 1, or a whole number of rows")
        return value

    @model_validator(mode="after")
    def _has_sources_once(self) -> Self:
        if self.train and self.file_list:
            raise ValueError("data.train and data.file_list both name the rows. Set one of them to null")
        if not self._names_rows():
            raise ValueError("data.train: name at least 1 file, or set data.file_list")
        if self.weight_list and not self.file_list:
            raise ValueError(
                "data.weight_list needs data.file_list. In data.train, give each source a weight"
            )
        return self


class DataSection(StreamSection):
    eval: Sources = {}
    """[Held-out rows](evaluation.md#held-out-sets), scored during the run. It takes what `data.train`
    does."""
    test: Sources = {}
    """Held-out rows, scored once at its end."""
    pretrain: Sources = {}
    """In place of `data.train` when `mode` is `pretrain`."""
    warmup: Sources = {}
    """In place of `data.train` when `mode` is `warmup`."""
    max_length: PositiveInt = 4096
    """In tokens. Longer rows are dropped and counted, never cut."""
    overfit: bool = False
    """Train on 128 rows alone, and score those."""

    @property
    def scores_from_train(self) -> bool:
        """Whether the rows that stand for `eval` come from `train`."""
        return bool(self.holdout or self.overfit)

    def _names_rows(self) -> bool:
        return bool(self.train or self.file_list or self.pretrain or self.warmup or self.test)

    @model_validator(mode="after")
    def _eval_is_usable(self) -> Self:
        if self.eval and self.holdout:
            raise ValueError("data.eval and data.holdout both name held-out rows. Set one of them to null")
        for key, sources in (("eval", self.eval), ("test", self.test)):
            if any(source.weight is not None for source in sources.values()):
                raise ValueError(f"data.{key} takes no weights, since each of its rows counts once")
        return self
