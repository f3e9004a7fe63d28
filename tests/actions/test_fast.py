import json

import numpy as np
import pytest
from scipy.fft import dct, idct
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from tokenizers.trainers import BpeTrainer

from rolltree.actions import (
    ActionDecodeError,
    ActionRangeError,
    FASTActionProcessor,
    load_tokenizer,
)


def rounded(chunks):
    return np.around(dct(chunks, axis=1, norm="ortho") * 10)


def texts(chunks, lowest):
    return ["".join(chr(int(code)) for code in (row - lowest).flat) for row in rounded(chunks)]


def test_the_published_files_give_the_ids_of_their_own_tokenizer(shared_data, motion):
    folder = shared_data / "fast_universal"
    theirs, ours = Tokenizer.from_file(str(folder / "tokenizer.json")), load_tokenizer(folder)
    chunks = motion(100, 30)
    rows = ours.encode(chunks)
    assert rows == [theirs.encode(text).ids for text in texts(chunks, -354)]
    np.testing.assert_allclose(
        ours.decode(rows, time_horizon=30, action_dim=3),
        idct(rounded(chunks) / 10, axis=1, norm="ortho"),
        atol=1e-12,
    )


def test_a_byte_that_the_vocabulary_lacks_is_an_error_and_not_dropped(tmp_path, motion):
    bpe = ByteLevelBPETokenizer()
    trainer = BpeTrainer(vocab_size=300, show_progress=False)
    bpe._tokenizer.train_from_iterator(texts(motion(50), -60), trainer)
    bpe.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "processor_config.json").write_text(json.dumps({"scale": 10, "min_token": -60}))
    loaded = FASTActionProcessor.from_pretrained(tmp_path)
    assert loaded(motion(50)) == [bpe.encode(text).ids for text in texts(motion(50), -60)]
    with pytest.raises(ActionRangeError, match="lacks one of its bytes"):
        loaded(np.full((12, 3), 100))


@pytest.mark.parametrize("value", [-5, 1600, 1e9])
def test_what_fast_would_clip_is_refused(motion, value):
    with pytest.raises(ActionRangeError, match="range"):
        FASTActionProcessor.fit(motion(20))(np.full((12, 3), value))


def test_a_cut_chunk_is_an_error_and_not_zeros(motion):
    fitted = FASTActionProcessor.fit(motion(20))
    with pytest.raises(ActionDecodeError, match="coefficients, not 36"):
        fitted.decode([fitted(motion(1))[0][:-1]])
