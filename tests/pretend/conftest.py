"""These tests take over their process, so tests/models/test_pretend_gpu.py starts one for them.

ROLLTREE_PRETEND=cuda pytest tests/pretend
"""

import gc
import os

import pytest

KIND = os.environ.get("ROLLTREE_PRETEND")
collect_ignore_glob = [] if KIND else ["test_*.py"]


def pytest_collection_modifyitems(items):
    for item in items:
        if (only := item.get_closest_marker("device")) and only.args[0] != KIND:
            item.add_marker(pytest.mark.skip(reason=f"for {only.args[0]}"))


@pytest.fixture(scope="session")
def installed():
    import pretend_gpu

    return pretend_gpu.install(KIND)


@pytest.fixture
def gpu(installed):
    gc.collect()
    installed.become()
    return installed
