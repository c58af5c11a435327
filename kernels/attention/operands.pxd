# Reshapes, transposes, slices and broadcasts that a kernel follows as strides, in place of copies.

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport MAX_RANK, Call, Tensor


cdef enum:
    MAX_PIECES = 24
    MAX_STAGES = 48

# An axis is made of pieces, the slowest first: merging axes that lie apart in memory keeps both.
cdef struct Piece:
    int64_t size, stride
    int axis

cdef struct Layout:
    int rank, count
    int64_t offset
    int64_t shape[MAX_RANK]
    Piece pieces[MAX_PIECES]

# The shape after each step so far, for later steps to take sizes from.
cdef struct Stages:
    int count
    int ranks[MAX_STAGES]
    int64_t shapes[MAX_STAGES][MAX_RANK]

# A stack of matrices. Strides and steps are in elements, and 0 along a broadcast axis.
cdef struct Matrices:
    char *data
    int64_t stride, step
    int count
    int64_t sizes[MAX_RANK]
    int64_t strides[MAX_RANK]


cdef class View:
    cdef int64_t *words
    cdef int length

    # Each is False where strides cannot express the view, or a step is invalid or empty.
    cdef bint follow(self, const Call *call, Layout *layout, Stages *stages) noexcept nogil
    # For a result that is yet to be written: `layout` starts dense and ends as the place of each
    # element in the viewed result, which is dense and has the shape of the last stage.
    cdef bint follow_back(self, const Call *call, Layout *layout, Stages *stages) noexcept nogil


cdef void dense_layout(Layout *layout, int rank, const int64_t *shape) noexcept nogil
# Widens `shape`, which has `rank` axes, by all but the last `skipped` axes of the layout.
cdef bint broadcast_into(int64_t *shape, int rank, const Layout *layout, int skipped) noexcept nogil
# The layout as one matrix for each index of `leading`. Along an axis where it has fewer, each is
# repeated in turn.
cdef bint stack_matrices(Matrices *matrices, const Tensor *tensor, const Layout *layout, int rank,
                         const int64_t *leading) noexcept nogil


# Counts axes from the end, starting at 1; those that the layout lacks have one entry.
cdef inline int64_t size_from_end(const Layout *layout, int place) noexcept nogil:
    return layout.shape[layout.rank - place] if place <= layout.rank else 1


cdef inline int64_t matrix_offset(const Matrices *matrices, int64_t index) noexcept nogil:
    cdef int64_t offset = 0
    cdef int i
    for i in range(matrices.count - 1, 0, -1):
        offset += index % matrices.sizes[i] * matrices.strides[i]
        index //= matrices.sizes[i]
    return offset + index * matrices.strides[0] if matrices.count else 0
