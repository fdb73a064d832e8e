"""A wait on the GPU, by its clock, which stands in for a transfer between GPUs."""

import triton
from triton.language.extra.cuda import globaltimer


@triton.jit(do_not_specialize=["nanoseconds"])
def _wait(nanoseconds):  # type: ignore[no-untyped-def]
    now = globaltimer()
    end = now + nanoseconds
    while now < end:
        now = globaltimer()


def occupy(seconds: float) -> None:
    """Keep the current stream busy, with one warp."""
    _wait[(1,)](int(seconds * 1e9), num_warps=1)
