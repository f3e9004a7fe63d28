import numpy as np
import pytest

from rolltree.datasets.video import read_video, write_video
from rolltree.errors import InputError

av = pytest.importorskip("av")


def fading(count, height=32, width=48):
    """Red above and blue below, with more green in each frame."""
    frames = np.zeros((count, height, width, 3), np.uint8)
    frames[:, : height // 2, :, 0] = frames[:, height // 2 :, :, 2] = 200
    frames[..., 1] = np.linspace(0, 240, count)[:, None, None]
    return frames


@pytest.mark.parametrize("suffix", ["mp4", "MOV", "mkv", "webm"])
def test_frames_come_back_in_order_and_in_colour(tmp_path, suffix):
    path = tmp_path / f"clip.{suffix}"
    write_video(path, iter(fading(7)), 12.5)
    assert np.abs(np.stack(list(read_video(path))) - fading(7).astype(int)).mean() < 6
    with av.open(path) as video:
        times = [frame.time for frame in video.decode(video=0)]
    assert times[-1] - times[0] == pytest.approx(6 / 12.5)


def test_an_odd_side_grows_by_one(tmp_path):
    write_video(tmp_path / "odd.mp4", fading(2, 31, 17), 10)
    assert [frame.shape for frame in read_video(tmp_path / "odd.mp4")] == [(32, 18, 3)] * 2


@pytest.mark.parametrize(
    ("name", "frames", "cause"),
    [
        ("a.txt", fading(2), "ends in one of"),
        ("a.mp4", [], "no frames"),
        ("a.mp4", fading(2) / 255, "frame 0: a frame is height x width x 3 of uint8"),
        ("a.mp4", [*fading(2), *fading(1, 16)], "frame 2 has shape"),
    ],
)
def test_bad_frames_leave_no_file(tmp_path, name, frames, cause):
    with pytest.raises(InputError, match=cause):
        write_video(tmp_path / name, frames, 10)
    assert not list(tmp_path.iterdir())


def test_what_is_no_video_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video("whole.mp4", fading(30), 10)
    whole = (tmp_path / "whole.mp4").read_bytes()
    playlist = b"ffconcat version 1.0\nfile whole.mp4\n"
    for content in (b"", b"some text", whole[: len(whole) // 2], playlist):
        (tmp_path / "bad.mp4").write_bytes(content)
        with pytest.raises(InputError, match=r"bad\.mp4: is not a video"):
            list(read_video("bad.mp4"))
