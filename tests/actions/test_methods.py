import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rolltree.actions import ActionTokenizer, fit_tokenizer, load_tokenizer
from rolltree.errors import InputError

FIXTURES = Path(__file__).parents[1] / "fixtures" / "actions"
METHODS = ["phrases", "residual-fast", "intent", "fast", "bins"]


@pytest.fixture(scope="module", params=METHODS)
def fitted(request, motion):
    return fit_tokenizer(motion(150) * 50 + 7, request.param, vocab_size=300)


def test_a_sampler_that_keeps_to_allowed_ids_always_gets_a_chunk(fitted):
    rng = np.random.default_rng(0)
    for _ in range(15):
        ids = []
        while len(allowed := fitted.allowed_next(ids)):
            ids.append(int(rng.choice(allowed)))
        assert np.isfinite(fitted.decode([ids])).all()


def test_the_encoders_ids_are_allowed_and_end_the_chunk(fitted, motion):
    for ids in fitted.encode(motion(150)[:10] * 50 + 7):
        assert all(token in fitted.allowed_next(ids[:end]) for end, token in enumerate(ids))
        assert not len(fitted.allowed_next(ids))


def test_a_loaded_tokenizer_works_in_the_robots_units(fitted, motion, tmp_path):
    chunks = motion(150) * 50 + 7
    fitted.save_pretrained(tmp_path)
    loaded = load_tokenizer(tmp_path)
    assert loaded.method == fitted.method
    assert loaded.encode(chunks) == fitted.encode(chunks)
    assert np.abs(loaded.decode(loaded.encode(chunks)) - chunks).mean() < 1.5


def test_fitting_twice_gives_the_same_ids(fitted, motion):
    chunks = motion(150) * 50 + 7
    again = fit_tokenizer(list(chunks), fitted.method, vocab_size=300)
    assert again.encode(chunks) == fitted.encode(chunks)


@pytest.mark.parametrize("method", METHODS)
def test_bad_data_is_named(method, motion):
    chunks = motion(4)
    with pytest.raises(InputError, match="vocab_size 1 is too small"):
        fit_tokenizer(chunks, method, vocab_size=1)
    with pytest.raises(InputError, match=r"shape \(2, 2, 12, 3\)"):
        fit_tokenizer(chunks.reshape(2, 2, 12, 3), method)
    with pytest.raises(InputError, match=r"chunk 1 has shape \(12, 2\)"):
        fit_tokenizer([chunks[0], chunks[1, :, :2]], method)
    with pytest.raises(InputError, match="empty"):
        fit_tokenizer([], method)
    with pytest.raises(InputError, match="time_horizon 513 is too large"):
        fit_tokenizer(np.zeros((1, 513, 1)), method)
    chunks[2, 5, 1] = np.nan
    with pytest.raises(InputError, match="chunk 2, step 5, joint 1 is NaN"):
        fit_tokenizer(chunks, method)


def test_encoding_refuses_infinity_and_transposed_chunks(fitted):
    with pytest.raises(InputError, match="infinite"):
        fitted.encode(np.full((12, 3), np.inf))
    with pytest.raises(InputError, match=r"shape \(3, 12\)"):
        fitted.encode(np.zeros((3, 12)))


def test_a_wrong_method_or_option_is_named(motion):
    with pytest.raises(InputError, match="Did you mean residual-fast"):
        fit_tokenizer(motion(2), "residual_fast")
    with pytest.raises(InputError, match="fast has no target_rmse"):
        fit_tokenizer(motion(2), "fast", target_rmse=0.1)


@pytest.mark.parametrize("method", METHODS)
def test_files_of_format_version_1_keep_their_meaning(method):
    expected = json.loads((FIXTURES / "expected.json").read_text())
    loaded = load_tokenizer(FIXTURES / method)
    assert loaded.encode(expected["chunk"]) == [expected[method]["ids"]]
    decoded = loaded.decode([expected[method]["ids"]])[0]
    np.testing.assert_allclose(decoded, expected[method]["decoded"], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("json", lambda data: data.replace(b'version": 1', b'version": 2'), "format version 2"),
        ("json", lambda data: data[:40], "JSONDecodeError"),
        ("json", lambda data: data.replace(b'"step"', b'"pets"'), "step"),
        ("json", lambda data: data.replace(b"phrases", b"bins"), "holds the method bins"),
        ("safetensors", lambda data: data[:-1] + b"\x7f", "damaged"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, name, change, message):
    shutil.copytree(FIXTURES / "phrases", tmp_path, dirs_exist_ok=True)
    path = tmp_path / f"action_tokenizer.{name}"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        ActionTokenizer.from_pretrained(tmp_path)


def test_importing_actions_does_not_import_torch():
    code = "import sys, rolltree.actions.report; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
