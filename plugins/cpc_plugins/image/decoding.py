"""Decoding of image files to upright `(rows, columns, channels)` arrays, composited on white."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from tifffile import PHOTOMETRIC, TiffFile
from tifffile import logger as tifffile_logger

from cpc.kit import ReadError, to_float32

type Array = NDArray[Any]
MAX_PIXELS = 89_000_000
"""Pillow's decompression bomb warning starts just above this."""
MAX_VALUES = 4 * MAX_PIXELS
_TIFF_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_SIXTEEN_BIT_MODES = "I", "I;16", "I;16B", "I;16L"
_FLIP_AXES = {2: [1], 3: [0, 1], 4: [0], 6: [0], 7: [0, 1], 8: [1]}
"""The axes to flip for each EXIF orientation. From 5 on, the two axes are then swapped."""

# tifffile logs an error for each file whose no-data value is the usual one, the lowest float32.
tifffile_logger().addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


def decode_image(path: Path, input_size: int) -> Array:
    """Decode an image file, keeping its bit depth and its bands.

    Args:
        path: The file.
        input_size: The model's input size. For speed, a JPEG may be decoded at a reduced size
            that is at least twice this.

    Raises:
        ReadError: If the file is damaged, too large or not an image.
    """
    with path.open("rb") as file:
        try:
            if file.read(4) in _TIFF_SIGNATURES and (array := _decode_deep_tiff(path)) is not None:
                return array
            with Image.open(file) as image:
                _check_size(*image.size)
                image.draft(None, (2 * input_size, 2 * input_size))
                return from_pillow(image)
        except ReadError, MemoryError:
            raise
        except UnidentifiedImageError:
            raise ReadError("not an image, or in an unknown format") from None
        except Image.DecompressionBombError:
            raise ReadError(f"it is past the limit of {MAX_PIXELS:,} pixels") from None
        except Exception as error:  # Each codec raises its own exception types.
            raise ReadError(f"cut off or damaged ({error})") from error


def from_pillow(image: Image.Image) -> Array:
    """Convert the first frame of a Pillow image to an upright array without transparency."""
    image = ImageOps.exif_transpose(image)
    if image.mode in _SIXTEEN_BIT_MODES:
        return np.asarray(image).astype(np.uint16)[..., None]
    if image.mode == "F":
        return np.asarray(image)[..., None]
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        return composite_on_white(np.asarray(image.convert(mode + "A")))
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def composite_on_white(array: Array) -> Array:
    """Composite `array` on white, and remove its last channel, which is the alpha."""
    values = to_float32(array)
    colors = 1 - values[..., -1:] * (1 - values[..., :-1])
    if array.dtype.kind == "u":
        colors = np.rint(colors * np.iinfo(array.dtype).max).astype(array.dtype)
    return colors


def _decode_deep_tiff(path: Path) -> Array | None:
    """Decode a TIFF with over 8 bits or with extra bands. For any other TIFF, return None."""
    with TiffFile(path) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        rows, columns = page.imagelength, page.imagewidth
        _check_size(columns, rows)
        # Pages are bands only where the file says so, or holds them as one array of is_gray planes.
        is_stacked = "C" in series.axes or series.axes == "QYX"
        source = series if is_stacked and series.ndim == 3 else page
        bands = source.size // (rows * columns)
        has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] != 0
        is_gray = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        if not (is_gray or page.photometric == PHOTOMETRIC.RGB) or (
            page.bitspersample <= 8 and bands - has_alpha == (1 if is_gray else 3)
        ):
            return None
        if source.size > MAX_VALUES:
            raise ReadError(f"its {bands} bands are past the limit of {MAX_VALUES:,} values")
        array = np.moveaxis(source.asarray(), [source.axes.index(axis) for axis in "YX"], [0, 1])
        orientation = int(page.tags.valueof("Orientation", 1))
        nodata = page.tags.valueof("GDAL_NODATA")
    array = array.reshape(rows, columns, bands)
    if nodata:
        _fill_nodata(array[..., : bands - has_alpha], float(str(nodata).replace(",", ".")))
    if array.dtype.kind == "i":
        array = (array / np.iinfo(array.dtype).max).astype(np.float32)
    if page.photometric == PHOTOMETRIC.MINISWHITE and array.dtype.kind == "u":
        array = (2**page.bitspersample - 1) - array
    array = np.flip(array, tuple(_FLIP_AXES.get(orientation, [])))
    array = array.swapaxes(0, 1) if orientation >= 5 else array
    return composite_on_white(array) if has_alpha else array


def _fill_nodata(array: Array, nodata: float) -> None:
    """Replace a GeoTIFF's no-data pixels in place with the mean of the rest of their band."""
    # The tag is decimal text, often with fewer digits than the float that it stands for.
    tolerance = 1e-5 if array.dtype.kind == "f" else 0
    for band in np.moveaxis(array, 2, 0):
        is_missing = np.isclose(band, np.float64(nodata), tolerance, 0) | np.isnan(band)
        if is_missing.all():
            raise ReadError(f"a band holds only the no-data value {nodata:g}")
        band[is_missing] = band[~is_missing].mean(dtype=np.float64)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ReadError(f"{width} by {height} is past the limit of {MAX_PIXELS:,} pixels")
