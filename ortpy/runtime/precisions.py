"""Which of the precisions this CPU gains from."""

from __future__ import annotations

from ortpy.runtime.settings import PRECISIONS


def is_gainful(precision: str) -> bool:
    """Whether the CPU multiplies faster in it than in float32."""
    if precision == "bfloat16":
        from ortpy._kernels.gemm.float_gemm import HAS_BFLOAT16

        return HAS_BFLOAT16
    from ortpy._kernels.gemm.scaled_gemm import GAINFUL_BITS

    return int(precision.removeprefix("int")) in GAINFUL_BITS


def runnable_precision(wanted: str) -> str:
    """The wanted one if the CPU gains from it, or else the next more exact one that it does."""
    return next(filter(is_gainful, PRECISIONS[PRECISIONS.index(wanted) : 0 : -1]), "float32")
