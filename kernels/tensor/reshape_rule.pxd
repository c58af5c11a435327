# What a Reshape's target means. `reshaped_dims` in ops/tensor/views.py says the same of symbols.

from libc.stdint cimport int64_t

cdef extern from * nogil:
    bint __builtin_mul_overflow(int64_t a, int64_t b, int64_t *result)


# Turns `target` into the new shape, in place, and returns NULL; or returns why it cannot be one.
#
# A 0 keeps the source's dimension, unless `allowzero`, and one -1 takes whatever is left. Kept
# dimensions play no part in that division, so [0, -1] turns the empty [0, 3, 4] into [0, 12].
cdef inline const char *resolve_target(const int64_t *source, int source_rank, int64_t *target,
                                       int rank, bint allowzero) noexcept nogil:
    cdef int64_t stated = 1, remaining = 1, kept = 0
    cdef int axis, free = -1
    cdef bint keeps_an_empty_axis = False
    for axis in range(rank):
        if target[axis] == 0 and not allowzero:
            if axis >= source_rank:
                return "a 0 copies a dimension that does not exist"
            target[axis] = source[axis]
            kept |= 1 << axis
            keeps_an_empty_axis |= source[axis] == 0
        elif target[axis] == -1 and free < 0:
            free = axis
        elif target[axis] < 0:
            return "only one dimension may be negative, and it must be -1"
        elif __builtin_mul_overflow(stated, target[axis], &stated):
            return "that is too large"
    for axis in range(source_rank):
        remaining *= 1 if kept >> axis & 1 else source[axis]
    if free >= 0:
        if stated == 0:
            return "beside a 0, the -1 could be anything"
        target[free] = remaining // stated if remaining % stated == 0 else 0
        stated *= target[free]
    if stated != remaining and not keeps_an_empty_axis:
        return "the numbers of elements differ"
    return NULL
