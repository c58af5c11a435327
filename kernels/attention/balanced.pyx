# distutils: sources = kernels/native/micro/attention_balanced.c
"""Attention's two products by Winograd's inner product, which attention_balanced.h describes."""

from ortpy._kernels.runtime.core cimport Isa, active_isa


cdef extern from "micro/attention_balanced.h" nogil:
    const void *attention_balanced_for(Isa isa)


cdef const void *balanced_products() noexcept nogil:
    return attention_balanced_for(active_isa())
