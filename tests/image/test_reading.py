import numpy as np
import pytest
import tifffile
from PIL import Image

from cpc import ReadError
from cpc.modality.base import to_float32
from cpc_plugins.image import decoding
from cpc_plugins.image.decoding import decode_image

RAMP = np.linspace(0, 1, 24)[:, None] * np.linspace(0.3, 1, 40)
COLORS = np.stack([RAMP, 1 - RAMP, RAMP[::-1]], axis=-1)
IMAGE = Image.fromarray(np.rint(255 * COLORS).astype(np.uint8))
DEEP = np.random.default_rng(0).integers(0, 1 << 16, (24, 40, 7), np.uint16)
T = Image.Transpose
# What a camera stores, for each orientation that it then declares.
STORED = [None, T.FLIP_LEFT_RIGHT, T.ROTATE_180, T.FLIP_TOP_BOTTOM]
STORED += [T.TRANSPOSE, T.ROTATE_90, T.TRANSVERSE, T.ROTATE_270]


def read_floats(path):
    return to_float32(decode_image(path, 32))


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        *((s, "RGB") for s in ("jpg", "png", "webp", "tif", "bmp", "gif")),
        ("jpg", "CMYK"),
        ("png", "P"),
    ],
)
def test_decode_image_preserves_colors_in_each_format(tmp_path, suffix, mode):
    IMAGE.convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / f"a.{suffix}", quality=95)
    assert abs(read_floats(tmp_path / f"a.{suffix}") - COLORS).mean() < 0.015


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_image_applies_exif_orientation(tmp_path, orientation):
    stored = IMAGE if orientation == 1 else IMAGE.transpose(STORED[orientation - 1])
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in ("a.jpg", "a.png", "a.tif"):
        stored.save(tmp_path / name, exif=exif, quality=95)
    deep, tag = np.asarray(stored).astype(np.uint16) * 257, (0x0112, "H", 1, orientation)
    tifffile.imwrite(tmp_path / "deep.tif", deep, extratags=[tag])
    for path in tmp_path.iterdir():
        assert abs(read_floats(path) - COLORS).mean() < 0.015


@pytest.mark.parametrize("bands", [1, 3, 4, 7])
@pytest.mark.parametrize("layout", ["contig", "separate", None])
def test_decode_image_keeps_tiff_depth_and_bands(tmp_path, bands, layout):
    array = DEEP[..., :bands]
    stored = array if layout == "contig" else np.moveaxis(array, 2, 0)
    options = {"photometric": "minisblack", "planarconfig": layout if bands > 1 else None}
    tifffile.imwrite(tmp_path / "a.tif", stored.squeeze(), compression="lzw", **options)
    np.testing.assert_array_equal(decode_image(tmp_path / "a.tif", 32), array)


def test_decode_image_handles_16_bit_gray_and_alpha(tmp_path):
    Image.fromarray(DEEP[..., 0]).save(tmp_path / "deep.png")
    np.testing.assert_array_equal(decode_image(tmp_path / "deep.png", 32), DEEP[..., :1])
    Image.new("RGBA", (2, 2), (255, 0, 0, 51)).save(tmp_path / "faint.png")
    assert decode_image(tmp_path / "faint.png", 32)[0, 0].tolist() == [255, 204, 204]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "gif", "bmp"])
def test_decode_image_raises_for_truncated_or_oversized_file(tmp_path, suffix, monkeypatch):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(DEEP[..., :3].astype(np.uint8)).save(path)
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "MAX_PIXELS", 900)
        patch.setattr(decoding, "from_pillow", None)
        with pytest.raises(ReadError, match="40 by 24 is past the limit"):
            decode_image(path, 32)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ReadError, match=r"cut off|not an image"):
        decode_image(path, 32)


@pytest.mark.parametrize("mode", ["L", "RGB", "I;16"])
def test_decode_image_reads_first_page(mode, tmp_path):
    pages = [Image.new(mode, (6, 4), level) for level in (9, 99, 199)]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    np.testing.assert_array_equal(decode_image(tmp_path / "a.tif", 32), np.atleast_3d(pages[0]))


@pytest.mark.parametrize(
    ("dtype", "value", "tag"),
    [
        (np.float32, -9999, "-9999"),
        (np.float32, np.finfo(np.float32).min, "-3.40282e+38"),
        (np.float32, np.nan, "nan"),
        (np.uint16, 65535, "65535"),
    ],
)
def test_decode_image_fills_geotiff_nodata_with_band_mean(tmp_path, dtype, value, tag):
    array = np.array([[10, 20], [30, value]], dtype)
    tifffile.imwrite(tmp_path / "a.tif", array, extratags=[(42113, "s", 0, tag)])
    assert decode_image(tmp_path / "a.tif", 32).ravel().tolist() == [10, 20, 30, 20]
