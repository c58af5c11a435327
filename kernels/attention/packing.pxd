# A padded batch [B, S, ...] is packed into one sequence [1, N, ...] of the rows that matter.
#
# With B = 2, S = 4 and the mask [[1, 1, 0, 0], [0, 1, 0, 1]], N is 4, `starts` is [0, 2, 4] and
# `positions` is [0, 1, 1, 3]. FindLiveRows writes this record into an int64 tensor.

from libc.stdint cimport int64_t

from ortpy._kernels.attention.operands cimport Layout
from ortpy._kernels.runtime.core cimport Tensor


cdef struct LiveRows:
    int64_t batch, length  # B and S
    int64_t count  # N, or 0 if this call's batch stays as it is
    int64_t longest  # the most rows that one sequence keeps


# Gives a packed operand of attention the padded batch's shape, so that the masks fit it. Its rows
# are on the axis `place` from the end. Every sequence then appears to start at the first row.
cdef int pretend_padded(Layout *layout, const LiveRows *rows, int place) except -1 nogil
# Copies the entries at `positions` of each of a mask's rows to `space`, and points the rows there.
cdef void close_up_mask(const void **rows, int count, int64_t step, int64_t size,
                        const int64_t *positions, int64_t keys, char *space) noexcept nogil


# NULL if nothing is packed.
cdef inline const LiveRows *live_rows(const Tensor *tensor) noexcept nogil:
    if tensor == NULL or (<const LiveRows *>tensor.data).count == 0:
        return NULL
    return <const LiveRows *>tensor.data


# Where each sequence begins among the packed rows, and then N.
cdef inline int64_t *starts_of(const LiveRows *rows) noexcept nogil:
    return <int64_t *>(rows + 1)


# Each packed row's position in its sequence.
cdef inline int64_t *positions_of(const LiveRows *rows) noexcept nogil:
    return starts_of(rows) + rows.batch + 1


# For each packed row: it is padding, kept only because something reads it.
cdef inline int64_t *padding_flags_of(const LiveRows *rows) noexcept nogil:
    return positions_of(rows) + rows.batch * rows.length
