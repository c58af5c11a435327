# numpy's rules for matmul, whatever the element type: shapes, and where each batch's matrices lie.

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport MAX_RANK, Tensor


# `count` products of [rows, depth] by [depth, columns]. Steps and strides are in elements.
cdef struct Batches:
    int64_t count, rows, depth, columns
    int64_t k_stride, n_stride  # within b
    int rank
    int64_t shape[MAX_RANK]
    int64_t a_steps[MAX_RANK]
    int64_t b_steps[MAX_RANK]


# Validates the shapes, and gives y its own. With `transposes_b`, the last two axes of b are taken
# in the other order.
cdef int plan_batches(Batches *plan, const Tensor *a, const Tensor *b, bint transposes_b, Tensor *y,
                      int dtype) except -1 nogil


# Of a's matrix and of b's.
cdef inline (int64_t, int64_t) batch_offsets(const Batches *plan, int64_t index) noexcept nogil:
    cdef int64_t in_a = 0, in_b = 0, position
    cdef int axis
    for axis in range(plan.rank - 1, -1, -1):
        position = index
        if axis:
            position, index = index % plan.shape[axis], index // plan.shape[axis]
        in_a, in_b = in_a + position * plan.a_steps[axis], in_b + position * plan.b_steps[axis]
    return in_a, in_b
