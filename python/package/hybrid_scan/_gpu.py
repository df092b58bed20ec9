"""What the whole process shares of the GPUs."""

import atexit

from . import _native

# CUDA may be starting on another thread, and must not be torn down under it.
atexit.register(_native.stop_gpu_work)


def set_gpu_memory_limit(limit: int) -> None:
    """Sets the bytes of each GPU's memory that this process's scans may use, cache included."""
    if limit < 1:
        raise ValueError(f"limit must be positive, not {limit}")
    _native.set_gpu_memory_limit(limit)
