"""A run config's rows and schedule, the same for training and for the commands that inspect them."""

from monet_ds.config.schema import RunConfig
from monet_ds.data.index.judging import Rule
from monet_ds.data.order.planner import Schedule
from monet_ds.data.reader import RowReader


def rule_of(config: RunConfig, reader: RowReader) -> Rule:
    return Rule(reader.measure, reader.fingerprint, config.data.buckets.by_key)


def schedule_of(config: RunConfig) -> Schedule:
    return Schedule(config.seed, config.train.global_batch_size, config.epochs, config.train.max_steps)
