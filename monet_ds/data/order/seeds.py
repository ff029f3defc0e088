"""The uses of a run's seed. Each has random numbers of its own, and no global generator is touched."""

from enum import IntEnum


class Purpose(IntEnum):
    SHUFFLE = 0
    TRAINING_NOISE = 1
    EVALUATION_NOISE = 2
    MIXING = 3
    BATCH_NOISE = 4
    SPEAKERS = 5
