"""Loads images as an image viewer would display them, whatever is wrong with their metadata."""

import io
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, TypeVar, cast

from PIL import ExifTags, Image, ImageOps

from monet_ds.data.archives import archives_for, open_file
from monet_ds.data.rows import BrokenRow

Size = tuple[int, int]
"""A size is (width, height)."""
Box = tuple[int, int, int, int]
"""A box is (left, top, right, bottom), in pixels of the upright image."""
ImageSource = Path | bytes
"""An image is a file, which may lie in a zip archive, or the content of one."""

MAX_PIXELS = 178_956_970  # This is Pillow's default limit, which other code may have lifted.

T = TypeVar("T")

_ROOT_KEY = "data.image_root"
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""This maps each EXIF orientation to the step that turns the image upright. From 5 on, sides swap."""
_PNG_START, _JPEG_START = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PNG_CHUNKS_NEEDED = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
# These markers start a JPEG's pixels, its first kind of metadata, and its EXIF data and colour space.
_JPEG_PIXELS, _JPEG_METADATA, _JPEG_METADATA_NEEDED = 0xDA, 0xE0, (0xE1, 0xEE)


def open_image_file(source: ImageSource) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else open_file(source)


def image_size(source: ImageSource, root_key: str = _ROOT_KEY) -> Size:
    """Returns the size after EXIF rotation, reading only the header."""
    return _read(source, root_key, lambda image: image.size[::-1] if _is_rotated(image) else image.size)


def load_image(
    source: ImageSource,
    size: Size,
    crop: bool = False,
    root_key: str = _ROOT_KEY,
    blanked: Sequence[Box] = (),
) -> Image.Image:
    """Returns the image in RGB at `size`, with transparent areas on white.

    It is stretched to fit, or centre-cropped if `crop` is set. The `blanked` boxes turn grey before that, so
    resizing spreads nothing of them into their surroundings.
    """

    def load(stored: Image.Image) -> Image.Image:
        stored.load()
        transpose = _TRANSPOSES.get(_orientation(stored))
        image = stored if transpose is None else stored.transpose(transpose)
        if image.mode.startswith(("I", "F")):  # convert() would clip these modes instead of scaling them.
            scale = 255 / _white_level(image, stored.format)
            image = image.convert("F").point(lambda level: level * scale + 0.5).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        for box in blanked:
            image.paste("grey", box)
        resize = ImageOps.fit if crop else Image.Image.resize
        return resize(image, size, Image.Resampling.BICUBIC)

    return _read(source, root_key, load)


def _white_level(image: Image.Image, file_format: str | None) -> float:
    """Returns the pixel value that represents white in a 16-bit or 32-bit image."""
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format == "PPM"):
        return 65535
    darkest, brightest = cast(tuple[float, float], image.getextrema())
    if darkest < 0 or brightest > 255:
        raise ValueError("its 32-bit pixel values have no standard range. Save it with 8 or 16 bits")
    return 1 if image.mode == "F" and brightest <= 1 else 255


def _is_rotated(image: Image.Image) -> bool:
    """Returns whether the EXIF orientation swaps the width and height."""
    # Asking a PNG for EXIF data that its header lacks would decode the whole image.
    if image.format == "PNG" and "exif" not in image.info:
        return False
    # A TIFF reports its size with the rotation already applied.
    return image.format != "TIFF" and _orientation(image) >= 5


def _orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation. As in a viewer, one that cannot be read means upright."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return int(orientation) if orientation and orientation in _TRANSPOSES else 1
    except Exception:  # Pillow raises many exception types on damaged EXIF data.
        return 1


def _read(source: ImageSource, root_key: str, work: Callable[[Image.Image], T]) -> T:
    """Returns the result of `work` on the opened image. Any failure becomes a BrokenRow that names it."""

    def attempt(file: IO[bytes]) -> T:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return work(image)

    def broken(problem: str, reason: str) -> BrokenRow:
        if isinstance(source, bytes):
            return BrokenRow(f"an image inside the row {problem}", reason=reason)
        return BrokenRow(f"image {source} {problem}", reason=reason, about=[source, *archives_for(source)])

    try:
        with open_image_file(source) as file:
            try:
                return attempt(file)
            except (ValueError, SyntaxError, OSError):
                file.seek(0)
                if not file.read(len(_PNG_START)).startswith((_PNG_START, _JPEG_START)):
                    raise
                file.seek(0)
                return attempt(io.BytesIO(b"".join(_without_metadata(file.read()))))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise broken(f"does not exist. Check the path and {root_key}", "a missing image") from error
    except Image.DecompressionBombError as error:
        problem = f"is above the limit of {MAX_PIXELS:,} pixels. Scale it down"
        raise broken(problem, "too large an image") from error
    except Image.UnidentifiedImageError as error:
        raise broken("cannot be read: it is in no known image format", "an unreadable image") from error
    except Exception as error:  # Pillow's decoders raise many exception types on damaged files.
        raise broken(f"cannot be read: {error}", "an unreadable image") from error


def _without_metadata(content: bytes) -> Iterator[bytes]:
    """Yields the parts of a PNG or JPEG other than its texts and profiles.

    Pillow refuses a file in which those are large or damaged, though its pixels are good.
    """
    if content.startswith(_PNG_START):
        yield content[: (start := len(_PNG_START))]
        while start + 8 <= len(content):
            size, kind = struct.unpack_from(">I4s", content, start)
            end = start + size + 12  # A chunk also holds its size, its kind and a checksum.
            if kind in _PNG_CHUNKS_NEEDED:
                yield content[start:end]
            start = end
    else:
        yield content[: (start := len(_JPEG_START))]
        while start + 4 <= len(content) and (marker := content[start + 1]) != _JPEG_PIXELS:
            end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
            if marker < _JPEG_METADATA or marker in _JPEG_METADATA_NEEDED:
                yield content[start:end]
            start = end
    yield content[start:]
