import base64
import io

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltree.datasets import load_image
from rolltree.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
PICTURE = PIL.Image.fromarray(PIXELS)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_every_kind_of_source_gives_the_same_image(tmp_path):
    data = encoded(PICTURE)
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "\xe9.png").write_bytes(data)
    uri = "data:image/png;base64," + base64.b64encode(data).decode()
    sources = ["in/\xe9.png", "in\\e\u0301.png", (tmp_path / "in" / "\xe9.png").as_uri(), data, uri]
    sources += [{"bytes": data, "path": "gone.png"}, {"bytes": None, "path": "in/\xe9.png"}]
    sources += [PICTURE, load_image(data), {"image_url": {"url": uri}}, encoded(PICTURE, "BMP")]
    images = [load_image(source, base=tmp_path) for source in sources]
    assert len({image.digest for image in images}) == 1
    assert np.array_equal(images[0].pixels(), PIXELS)
    assert images[0].source == str(tmp_path / "in" / "\xe9.png")


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (8, 1), (3, 2), (6, 3)])
def test_exif_rotation_is_applied_once(orientation, quarter_turns):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    image = load_image(encoded(PICTURE, exif=exif))
    assert np.array_equal(image.pixels(), np.rot90(PIXELS, quarter_turns))
    assert load_image(image.png) == image


@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), {}, (255, 204, 204)),
        ("LA", (0, 51), {}, (204, 204, 204)),
        ("L", 90, {}, (90, 90, 90)),
        ("1", 1, {}, (255, 255, 255)),
        ("I;16", 257 * 100, {}, (100, 100, 100)),
        ("F", 0.2, {"kind": "TIFF"}, (51, 51, 51)),
        ("P", (10, 20, 30), {}, (10, 20, 30)),
        ("P", (10, 20, 30), {"transparency": 0}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), {"kind": "JPEG"}, (0, 255, 255)),
    ],
)
def test_modes_become_rgb_on_white(mode, colour, options, expected):
    image = load_image(encoded(PIL.Image.new(mode, (8, 8), colour), **options))
    assert image.pixels().getpixel((0, 0)) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("nowhere.png", "nowhere.png: no such file"),
        (".", "a folder"),
        ("http://localhost/a.png", "not fetched"),
        (b"<html>", "not one of PNG"),
        (encoded(PICTURE)[:80], "damaged"),
        ("data:image/png;base64,A", "base64"),
        ("A" * 5000, "not a path"),
        (b"P4 9000 9000 ", "9000 x 9000 pixels"),
        (b"P4 90000 90000 ", "over 80,000,000 pixels"),
        (7, "not int"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_image_says_why(source, cause):
    with pytest.raises(InputError, match=cause):
        load_image(source)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP"]), st.floats(0, 0.99), st.binary(max_size=3))
def test_damage_gives_an_image_or_an_input_error(kind, place, junk):
    data = encoded(PICTURE, kind)
    cut = int(place * len(data))
    try:
        image = load_image(data[:cut] + junk + data[cut + 1 :])
    except InputError:
        return
    assert load_image(image.png) == image


def test_a_screenshot_named_by_macos(tmp_path):
    PICTURE.save(path := tmp_path / "Screenshot 10.00.00\u202fAM.png")
    assert np.array_equal(load_image(str(path)).pixels(), PIXELS)
