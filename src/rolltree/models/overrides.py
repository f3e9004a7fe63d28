from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

Forwards = Mapping[torch.nn.Module, Callable[..., Any]]


@contextmanager
def overriding(forwards: Forwards) -> Iterator[None]:
    """Give modules other forward functions for a while. Their weights and names stay put."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            if own is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = own
