import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.fft import idct

from rolltree.actions import ActionTokenizer


@pytest.mark.parametrize("robot", ["so101", "droid"])
def test_a_fifth_fewer_tokens_than_fast_on_held_out_episodes(shared_data, robot):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "actions.py"))
    train, test, fast = benchmark["prepare"](shared_data, robot)
    rms, mean_length = benchmark["rms"], benchmark["mean_length"]

    def rounding(chunks):
        return idct(fast.rounded(chunks) / 10, axis=1, norm="ortho") - chunks

    ours = ActionTokenizer.fit(train, target_rmse=0.9 * rms(rounding(train)), normalize=False)
    rows = ours.encode(test)
    errors = ours.decode(rows) - test
    assert rms(errors) <= 1.05 * rms(rounding(test))
    assert np.abs(errors).max() <= 2 * np.abs(rounding(test)).max()
    assert mean_length(rows) <= 0.8 * mean_length(fast.encode(test))
