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
    weight: NonNegativeFloat | None = None
    modality: str = Field(default=DEFAULT_MODALITY, min_length=1)
    split: str | None = None
    subset: str | None = None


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


Sources = Annotated[dict[str, SourceSection], BeforeValidator(_as_named_sources), WrapSerializer(_as_written)]


class BucketSection(Section):
    by_length: int | None = Field(default=None, ge=1, le=1000)
    length_range: tuple[NonNegativeInt, PositiveInt] | None = None
    by_key: str | None = Field(default=None, min_length=1)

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
    file_list: LocalPath | None = None
    weight_list: LocalPath | None = None
    modality_weights: dict[str, NonNegativeFloat] = {}
    mixing: Literal["weighted", "round_robin"] = "weighted"
    cycle: bool = True
    shuffle: bool = True
    skip_ratio: Fraction = 0.0
    max_samples: PositiveInt | None = None
    holdout: PositiveFloat | None = None
    buckets: BucketSection = Field(default_factory=BucketSection)
    max_broken_rows: NonNegativeInt = 0
    max_failed_rows: NonNegativeInt = 100
    workers: NonNegativeInt = 2
    prefetch: PositiveInt = 4
    index_dir: LocalPath | None = None
    index_workers: PositiveInt | None = None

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
    test: Sources = {}
    pretrain: Sources = {}
    warmup: Sources = {}
    max_length: PositiveInt = 4096
    overfit: bool = False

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
