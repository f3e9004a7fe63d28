"""What FAST and Residual FAST share: rounded DCT coefficients, frequency by frequency."""

import numpy as np
from scipy.fft import dct

from rolltree.actions.basis import dct_matrix
from rolltree.actions.chunks import Floats, check_shape
from rolltree.actions.normalization import Normalization, invert
from rolltree.errors import InputError


def rounded_coefficients(chunks: Floats, scale: float) -> Floats:
    """(B, T, D) actions to (B, T * D) whole numbers."""
    count, horizon, dim = chunks.shape
    return np.rint(dct(chunks, axis=1, norm="ortho") * scale).reshape(count, horizon * dim)


def actions_from(spectra: Floats, scale: float, normalization: Normalization | None) -> Floats:
    """(B, T, D) whole numbers to actions."""
    return invert(normalization, (dct_matrix(spectra.shape[1]).T / scale) @ spectra)


def decoded_shape(
    horizon: int | None, dim: int | None, normalization: Normalization | None
) -> tuple[int, int]:
    """The shape is never remembered from an earlier call, which another thread may have made."""
    if horizon is None or dim is None:
        missing = "time_horizon" if horizon is None else "action_dim"
        raise InputError(f"pass {missing}: this tokenizer was not fitted to one shape of chunk")
    if normalization is not None and dim != len(normalization.scale):
        raise InputError(f"action_dim is {dim}, but {len(normalization.scale)} joints were fitted")
    return check_shape(horizon, dim)
