"""One BLAS thread while fitting.

Fitting makes thousands of small products. Beside any other busy process, threads that wait for
each other at every one of them make it several times slower than one thread is.
"""

from contextlib import AbstractContextManager
from typing import Any

from threadpoolctl import threadpool_limits


def one_blas_thread() -> AbstractContextManager[Any]:
    return threadpool_limits(1, user_api="blas")
