"""One rule gives a picture both its aspect bucket and its size, so that a bucket never mixes shapes."""

import itertools
import math
from fractions import Fraction

from monet_ds.data.images import Size

_UNIT = 16
# Short by long side, in units, at the sizes that NAVA's encoders use.
_TABULATED = (256, 512, 640, 960)
_CLASSES = {
    "1/1": ((16, 16), (32, 32), (40, 40), (60, 60)),
    "4/5": ((13, 17), (28, 35), (36, 44), (54, 66)),
    "3/4": ((12, 17), (27, 36), (34, 45), (52, 68)),
    "2/3": ((12, 19), (25, 39), (31, 49), (46, 74)),
    "9/16": ((12, 21), (24, 42), (30, 52), (44, 80)),
    "1/2": ((10, 22), (22, 45), (28, 56), (42, 84)),
    "2/5": ((9, 25), (20, 51), (25, 64), (38, 96)),
}
_SQUARED_THRESHOLDS = [
    *(Fraction(one) * Fraction(other) for one, other in itertools.pairwise(_CLASSES)),
    Fraction(0),
]


def aspect_of(size: Size) -> str:
    """Width/height of the nearest class, in ratio."""
    ratio = Fraction(min(size), max(size))
    name = next(name for name, least in zip(_CLASSES, _SQUARED_THRESHOLDS, strict=True) if ratio**2 >= least)
    return _inverse(name) if size[0] > size[1] else name


def size_of(aspect: str, side: int, stride: int) -> Size:
    """About as many pixels as a square of `side`, in whole strides."""
    portrait = aspect if aspect in _CLASSES else _inverse(aspect)
    if side in _TABULATED:
        units = _CLASSES[portrait][_TABULATED.index(side)]
    else:
        scale = math.sqrt(Fraction(portrait))
        units = round(side / _UNIT * scale), round(side / _UNIT / scale)
    short, long = (max(1, each * _UNIT // stride) * stride for each in units)
    return (short, long) if aspect == portrait else (long, short)


def _inverse(name: str) -> str:
    return "/".join(reversed(name.split("/")))
