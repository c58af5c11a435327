from libc.stdint cimport int64_t


cdef extern from "micro/attention_balanced.h" nogil:
    int64_t balanced_bytes(int64_t keys, int64_t depth, int64_t value_depth)


cdef const void *balanced_products() noexcept nogil  # a TileProducts
