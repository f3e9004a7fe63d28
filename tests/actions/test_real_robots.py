import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("robot", ["so101", "droid"])
def test_the_default_has_a_quarter_fewer_tokens_than_fast_at_less_error(shared_data, robot):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "actions.py"))
    theirs, (tokens, rmse, peak) = benchmark["compared"](*benchmark["prepare"](shared_data, robot))
    assert tokens <= 0.75 * theirs[0]
    assert rmse <= theirs[1]
    assert peak <= 2 * theirs[2]
