import json

from rolltree.viewer.curves import Curves


def test_steps_that_a_resumed_run_did_again_replace_the_first_tries(tmp_path):
    curves = Curves(path := tmp_path / "metrics.jsonl")
    for losses in ([1, 2], [1, 2, 3], [1, 2.25, 3.25, 4.25], [1]):
        points = list(enumerate(losses, 1))
        path.write_text("".join(json.dumps({"step": n, "loss": x}) + "\n" for n, x in points))
        assert curves.read() == {"loss": points}
