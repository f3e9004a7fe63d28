import io

import numpy as np
import PIL.Image
import pytest

from rolltree.datasets.frames import sample_frames
from rolltree.datasets.video import write_video
from rolltree.errors import InputError

# Frame n is grey 10 n.
FILM = np.broadcast_to(np.arange(21, dtype=np.uint8)[:, None, None, None] * 10, (21, 16, 24, 3))


def shades(cell, count=3, base=None):
    clip = sample_frames(cell, count, base)
    assert {(frame.shape, frame.dtype.name) for frame in clip.frames} == {((16, 24, 3), "uint8")}
    return [round(frame.mean() / 10) for frame in clip.frames]


def png(frame):
    PIL.Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    "cell",
    [
        FILM,
        FILM / 255,
        FILM[..., 0],
        FILM.transpose(0, 3, 1, 2),
        np.pad(FILM, [(0, 0)] * 3 + [(0, 1)], constant_values=255),
        list(FILM),
        FILM.tolist(),
        [PIL.Image.fromarray(frame) for frame in FILM],
        [{"bytes": png(frame), "path": None} for frame in FILM],
    ],
    ids=["array", "floats", "grey", "channels first", "rgba", "arrays", "lists", "pil", "bytes"],
)
def test_frames_in_memory(cell):
    assert shades(cell) == [0, 10, 20]


def test_arrays_and_images_in_files(tmp_path):
    np.save(tmp_path / "a.npy", FILM)
    np.savez(tmp_path / "b.npz", actions=np.zeros(21), frames=FILM)
    (tmp_path / "stills").mkdir()
    names = [f"stills/{number}.png" for number in range(21)]
    for name, frame in zip(names, FILM, strict=True):
        (tmp_path / name).write_bytes(png(frame))
    for cell in ("a.npy", " b.npz", tmp_path / "a.npy", "stills", names, ";".join(names)):
        assert shades(cell, base=tmp_path) == [0, 10, 20]
    assert shades("stills\\7.png", base=tmp_path) == [7, 7, 7]


def test_videos_by_path_or_as_bytes(tmp_path):
    pytest.importorskip("av")
    write_video(path := tmp_path / "a.mp4", FILM, 10)
    for cell in ("a.mp4", {"path": "a.mp4", "bytes": None}, {"bytes": path.read_bytes()}):
        assert shades(cell, base=tmp_path) == [0, 10, 20]
    assert shades(path, 41)[::2] == list(range(21))


def test_the_last_frame_is_always_taken_and_a_short_film_repeats():
    assert shades(FILM, 1) == [20]
    assert shades(FILM[:2], 4) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"frames": FILM[0]}, r"a\.npz: the array is \(16, 24, 3\)"),
        ({"frames": FILM[:0]}, "no frames"),
        ({"frames": FILM * 1.0}, "floats from 0 to 1"),
        ({"frames": FILM * np.nan}, "from nan to nan"),
        ({"frames": FILM[..., :2]}, "not height x width x 3"),
        ({"frames": np.array([{}])}, "pickled"),
        ({"left": FILM, "right": FILM}, '"left", "right". Name one frames'),
    ],
)
def test_arrays_that_are_no_film_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        sample_frames("a.npz", 3, tmp_path)
