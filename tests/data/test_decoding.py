"""Files that OpenCV alone would misread."""

import io
import subprocess
import sys

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps

from fpn_det.data.decoding.ranges import fit_range
from fpn_det.data.images import count_pages, read_image, read_raster, to_grey
from fpn_det.data.split.appearance import summarise
from fpn_det.data.verify.depth import with_range
from fpn_det.data.verify.image_check import inspect_images
from fpn_det.errors import UserError
from fpn_det.schema.input import InputSettings
from tests.data.exports import BOTH, WRITERS, contents, load, problems, write, write_coco

COLOUR = [200, 120, 40]
GEO_TAGS = [
    (33550, "d", 3, (1.0, 1.0, 0.0)),
    (33922, "d", 6, (0.0,) * 6),
    (34735, "H", 8, (1, 1, 0, 1, 1024, 0, 1, 1)),
    (42112, "s", 0, "<GDALMetadata/>"),
]


def scene(seed=0, height=48, width=64):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def gdal(path, values, alpha=False, planar=False, no_data=None, **options):
    """As GDAL writes it: RGB only for 8 bits, with further bands as extras."""
    values = np.atleast_3d(values)
    bands = values.shape[2]
    rgb = values.dtype == np.uint8 and bands in (3, 4)
    extras = ["unassalpha" if alpha else "unspecified"] * (bands - (3 if rgb else 1))
    tags = GEO_TAGS + ([(42113, "s", 0, no_data)] if no_data else [])
    layout = {"planarconfig": "separate" if planar else "contig", "extrasamples": extras} if bands > 1 else {}
    values = np.moveaxis(values, 2, 0) if planar else values
    photometric = "rgb" if rgb else "minisblack"
    tifffile.imwrite(
        path, values.squeeze(), photometric=photometric, extratags=tags, metadata=None, **layout, **options
    )
    return path


def deep_data(root, make, **options):
    """The usual data set, with `make(n)` as its nth image. Train's three come first."""
    for n, path in enumerate(sorted(write_coco(root).rglob("*.jpg"))):
        gdal(path, make(n), **options)
    return load(root)


def fitted(dataset, **settings):
    return with_range(InputSettings(**settings), dataset.splits["train"], None, None)


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"compression": "zstd", "tile": (16, 16)}, {"compression": "lzw", "predictor": 2, "byteorder": ">"}]
)
@pytest.mark.parametrize(
    ("kind", "scale", "more"),
    [("u2", 257, []), ("u2", 256, [90]), ("u1", 1, [90]), ("u1", 1, [0]), ("u1", 1, [90, 7]), ("u2", 257, [90, 7])],
)
def test_extra_bands_keep_the_colour_and_nothing_is_printed(tmp_path, capfd, kind, scale, more, options, planar):
    values = (np.full((48, 64, 1), scale) * [*COLOUR, *more]).astype(kind)
    path = gdal(tmp_path / "x.tif", values, alpha=len(more) == 1, planar=planar, no_data="-9999", **options)
    assert np.array_equal(read_image(path, checked=False), np.full((48, 64, 3), COLOUR))
    assert capfd.readouterr() == ("", "")


def test_bands_are_chosen_by_number_and_a_missing_one_is_named(tmp_path):
    path = gdal(tmp_path / "x.tif", np.full((48, 64, 4), [*COLOUR, 90], np.uint8), alpha=True)
    for bands, colour in ([4, 1, 2], [90, 200, 120]), ([4], [90] * 3):
        assert read_image(path, settings=InputSettings(bands=bands))[0, 0].tolist() == colour
    with pytest.raises(UserError, match=r"x\.tif: it has 4 bands, and input\.bands asks for band 5"):
        read_image(path, settings=InputSettings(bands=[5, 1, 2]))
    dataset = deep_data(tmp_path / "data", lambda n: np.dstack([scene(n)] * (1 if n == 3 else 2)))
    assert [p.file[-5:] for p in problems(dataset.read_as(InputSettings(bands=[4])), "missing_band")] == ["d.jpg"]
    assert len(problems(dataset.read_as(InputSettings()), "unused_bands")) == 2


@pytest.mark.parametrize(
    ("kind", "low", "high", "bands"),
    [("u2", 7800, 8310, 1), ("u2", 0, 4095, 3), ("f4", -20, 45, 1), ("f8", 0.01, 0.2, 5), ("i2", -900, 900, 2)],
)
def test_the_range_of_train_keeps_the_contrast(tmp_path, kind, low, high, bands):
    def shares(n):
        return np.dstack([scene(n), scene(n + 9)])[..., :bands] / 255

    dataset = deep_data(tmp_path, lambda n: (low + shares(n) * (high - low)).astype(kind), compression="zstd")
    settings = fitted(dataset)
    assert not problems(dataset.read_as(settings), "dark_image")
    for n, record in enumerate([*dataset.splits["train"], *dataset.splits["val"]]):
        expected = shares(n)[..., : 3 if bands > 2 else 1] * 255
        assert abs(read_image(record.path, settings=settings) - expected).mean() < 6
    assert all(facts.key is not None for facts in inspect_images([str(r.path) for r in dataset.splits["val"]], ""))


@pytest.mark.parametrize(("kind", "scale"), [("u2", 257), ("u2", 1), ("f4", 1 / 255), ("f4", 1)])
def test_values_that_use_their_encoding_keep_their_colours(tmp_path, kind, scale):
    def make(n):
        return (scene(n).clip(30, 220) * float(scale)).astype(kind)

    dataset = deep_data(tmp_path, make)
    pixels = read_image(dataset.splits["train"][0].path, settings=fitted(dataset))
    assert np.array_equal(pixels, scene(0).clip(30, 220))


@pytest.mark.parametrize(
    ("kind", "fill", "declared"), [("u2", 0, None), ("u2", 9, "9"), ("f4", np.nan, None), ("f4", -9999, None)]
)
def test_margins_dead_pixels_and_val_do_not_widen_the_range_and_a_small_object_does(tmp_path, kind, fill, declared):
    def make(n):
        values = (7800.0 + scene(n)[..., 0] // 8 + 5000 * (n > 2)).astype(kind)
        values[:10], values[20:24, 20:24], values[30, 30], values[40, 40] = fill, 8310, 60000, 3
        return values

    dataset = deep_data(tmp_path, make, no_data=declared)
    settings = fitted(dataset)
    assert settings.pixel_range == pytest.approx([7800, 8310], abs=4)
    assert not read_image(dataset.splits["train"][0].path, settings=settings)[:10].any()
    assert [p.split for p in problems(dataset.read_as(settings), "dark_image")] == ["val", "val"]


def test_a_range_holds_four_fifths_of_any_images_and_one_odd_image_cannot_flatten_the_rest():
    rng = np.random.default_rng(0)
    for _ in range(300):
        spans = np.sort(rng.integers(-3, 9, (rng.integers(1, 40), 2)) * 10.0 ** rng.integers(-3, 5))
        black, white = fit_range(spans)
        assert black < white
        assert ((spans[:, 0] >= black) & (spans[:, 1] <= white)).mean() >= 0.8
    assert fit_range(np.array([[7800.0, 8300]] * 20 + [[7800, 60000]])) == [7800, 8550]


@pytest.mark.parametrize("suffix", [".png", ".pgm", ".jp2", ".tif"])
def test_a_range_applies_to_deep_files_of_every_format_and_to_no_others(tmp_path, suffix):
    settings = InputSettings(pixel_range=[7800, 8312])
    lossless = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == ".jp2" else []
    for values, expected in (np.uint16(8000), 100), (np.uint8(77), 77):
        cv2.imwrite(str(path := tmp_path / f"x{suffix}"), np.full((64, 64), values), lossless)
        assert np.unique(read_image(path, settings=settings)).tolist() == [expected]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("shape", [(48, 64), (48, 64, 3)])
def test_without_a_range_sixteen_bits_are_read_as_opencv_reads_them(tmp_path, suffix, shape):
    values = np.random.default_rng(0).integers(0, 2**16, shape, np.uint16)
    cv2.imwrite(str(path := tmp_path / f"x{suffix}"), values)
    assert np.array_equal(read_image(path), cv2.imread(str(path), cv2.IMREAD_COLOR_RGB))
    full = read_image(path, settings=InputSettings(pixel_range=[0, 65535]))
    assert np.array_equal(full[..., ::-1], np.broadcast_to(np.atleast_3d(values >> 8), full.shape))


def test_floats_without_a_range_name_the_key(tmp_path):
    assert read_image(gdal(tmp_path / "x.tif", np.full((8, 8), 0.5, "f4"))).max() == 128
    with pytest.raises(UserError, match=r"x\.tif: .*input\.pixel_range"):
        read_image(gdal(tmp_path / "x.tif", np.full((8, 8), 300, "f4")))


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *((mode, "tiff_lzw") for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")),
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
    ],
)
def test_an_ordinary_tiff_has_the_pixels_and_the_key_that_opencv_gives(tmp_path, mode, compression):
    Image.fromarray(scene()).convert(mode).save(path := tmp_path / "x.tif", compression=compression)
    grey = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
    assert np.array_equal(read_image(path), cv2.imread(str(path), cv2.IMREAD_COLOR_RGB))
    assert np.array_equal(to_grey(read_raster(path.read_bytes()), None), grey)
    [facts] = inspect_images([str(path)], "")
    assert (facts.thumbnail, facts.key) == summarise(grey)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
def test_every_format_is_turned_upright_alike(tmp_path, format):
    stored = Image.fromarray(np.repeat(scene()[..., :1], 3, 2))
    for orientation in range(1, 9):
        exif, path = stored.getexif(), tmp_path / f"{orientation}.img"
        exif[0x0112] = orientation
        if format == "HEIC":
            pillow_heif.from_bytes("RGB", stored.size, stored.tobytes()).save(path, exif=exif.tobytes(), quality=95)
        elif format == "TIFF":
            stored.save(path, format, exif=exif)
        else:
            stored.save(path, format, exif=exif.tobytes(), quality=95)
        upright = np.array(ImageOps.exif_transpose(stored), int)
        assert abs(read_image(path) - upright).mean() < 4
        assert abs(read_image(path, ignore_exif=True) - np.array(stored, int)).mean() < 4
        assert inspect_images([str(path)], "")[0].height == len(upright)


def test_heic_is_found_and_read_or_its_extra_is_named(tmp_path, monkeypatch):
    for n, path in enumerate(sorted(WRITERS["yolo"](tmp_path).rglob("*.jpg"))):
        pillow_heif.from_pillow(Image.fromarray(scene(n))).save(path.with_suffix(".HEIC"))
        if n:  # the first stays, as a converted copy
            path.unlink()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pillow_heif", None)
        with pytest.raises(UserError, match=r"(?s)pip install .\.\[heic\].*b\.HEIC"):
            load(tmp_path).raise_if_unusable()
    assert contents(load(tmp_path)) == BOTH


def test_pages_are_named_but_overviews_and_channels_are_none(tmp_path, caplog):
    pages = np.moveaxis(scene(), 2, 0)
    path = write_coco(tmp_path) / "train/a.jpg"
    tifffile.imwrite(path, pages, photometric="minisblack")
    assert [(p.file[-5:], p.what) for p in problems(load(tmp_path), "several_pages")] == [("a.jpg", "it has 3 pages")]
    read_image(path, checked=False)
    assert "first of its 3 pages" in caplog.text
    with tifffile.TiffWriter(path) as writer:
        writer.write(scene(), metadata=None)
        writer.write(scene()[::2, ::2], subfiletype=1, metadata=None)
    assert count_pages(path) == 1
    five = np.dstack([scene(), scene(1)])[..., :5]
    for values, options in (pages, {"imagej": True, "metadata": {"axes": "CYX"}}), (five, {}):
        tifffile.imwrite(path, values, **options)
        assert count_pages(path) == 1
        assert np.array_equal(read_image(path), scene())


@pytest.mark.parametrize("compression", [None, "zstd", "jpeg"])
@pytest.mark.parametrize("share", [0.002, 0.5, 0.95])
def test_a_truncated_tiff_is_named(tmp_path, compression, share):
    data = gdal(tmp_path / "x.tif", scene(), compression=compression).read_bytes()
    with pytest.raises(UserError, match=r"x\.tif: .*truncated"):
        read_image(write(tmp_path / "x.tif", data[: int(len(data) * share)]))


JPEGS = [
    ("RGB", {}),
    ("L", {"optimize": True}),
    ("CMYK", {}),
    ("RGB", {"progressive": True}),
    ("RGB", {"restart_marker_rows": 1, "subsampling": 0}),
    ("RGB", {"exif": b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0\xff\xd8\xff\xd9"}),
]


def jpeg(pixels, mode, options):
    Image.fromarray(pixels).convert(mode).save(data := io.BytesIO(), "JPEG", **options)
    return data.getvalue()


@pytest.mark.parametrize(("mode", "options"), JPEGS)
def test_a_jpeg_with_all_its_pixels_is_used_however_it_ends(tmp_path, capfd, mode, options):
    letterboxed = scene(0, 120, 160)
    letterboxed[60:] = 128
    for n, pixels in enumerate([scene(0, 120, 160), letterboxed, np.full((9, 9, 3), 128, np.uint8)]):
        data = jpeg(pixels, mode, options)
        whole = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
        for m, form in enumerate([data, data[:-2], data[:-1], data + bytes(99), data + data[:700]]):
            path = write(tmp_path / f"{n}{m}.jpg", form)
            assert np.array_equal(read_image(path, checked=False), whole)
            assert np.array_equal(read_image(path), whole)
            [facts] = inspect_images([str(path)], "")
            assert not (facts.fault or facts.cut)
    assert "JPEG" not in capfd.readouterr().err


@pytest.mark.parametrize(("mode", "options"), JPEGS)
@pytest.mark.parametrize("ending", [b"\xff\xd9", b"", bytes(30_000)], ids=["marker", "nothing", "zeros"])
def test_a_jpeg_that_is_cut_anywhere_is_named(tmp_path, mode, options, ending):
    data = jpeg(scene(0, 120, 160), mode, options)
    for n, share in enumerate([0.5, *np.random.default_rng(0).uniform(0.2, 0.9, 8)]):
        path = write(tmp_path / f"{n}.jpg", data[: int(len(data) * share)] + ending)
        [facts] = inspect_images([str(path)], "")
        assert facts.cut or "truncated" in facts.fault
    with pytest.raises(UserError, match=r"0\.jpg: .*truncated"):
        read_image(tmp_path / "0.jpg", checked=False)


def test_a_half_grey_jpeg_stops_a_run_or_is_left_out(tmp_path):
    data = jpeg(scene(), "RGB", {"quality": 95})
    write(write_coco(tmp_path) / "train/b.jpg", data[: len(data) // 2] + data[-2:])
    with pytest.raises(UserError, match=r"b\.jpg: the image is truncated"):
        load(tmp_path).raise_if_unusable()
    assert list(contents(load(tmp_path, skip_bad_images=True))["train"]) == ["a", "c"]


def test_an_ordinary_jpeg_imports_no_further_library(tmp_path):
    path = write(tmp_path / "x.jpg", jpeg(scene(), "RGB", {}))
    program = (
        f"import sys; from fpn_det.data.images import read_image; read_image({str(path)!r}, checked=False); "
        "assert not {'tifffile', 'imagecodecs', 'pillow_heif'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
