# The engine that moves data: a walk over strided axes, cut into tiles and shared among threads.
#
#     start_walk(&walk, item_size(x.dtype))
#     add_axis(&walk, rows, columns, 1)      # outermost first: length, target and source strides
#     add_axis(&walk, columns, 1, rows)
#     run_copy(call, &walk, y.data, x.data)

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport MAX_RANK, Call, Tensor


cdef extern from "plane.h" nogil:
    ctypedef struct Extent:
        int64_t size, target, source, index

    ctypedef struct Plane:
        char *target
        const char *source
        const char *index
        Extent rows, columns
        int64_t bytes


cdef struct Walk:
    int rank
    int64_t bytes  # of one entry
    Extent axes[2 * MAX_RANK + 2]


ctypedef void (*TileTask)(void *context, const Plane *tile, int worker) noexcept nogil


# How to cut the last two axes of a walk, and what to do with each tile.
cdef struct Tiling:
    int64_t rows, columns
    double cost  # nanoseconds for one entry
    TileTask task
    void *context


cdef inline void start_walk(Walk *walk, int64_t bytes) noexcept nogil:
    walk.rank, walk.bytes = 0, bytes


# Steps are in bytes. An axis of length 1 is dropped, and one that continues the last is merged.
cdef inline void add_extent(Walk *walk, Extent axis) noexcept nogil:
    cdef Extent *last = walk.axes + walk.rank - 1
    if axis.size == 1:
        return
    if (walk.rank and last.target == axis.size * axis.target
            and last.source == axis.size * axis.source and last.index == axis.size * axis.index):
        axis.size *= last.size
        walk.rank -= 1
    walk.axes[walk.rank] = axis
    walk.rank += 1


# Strides are in entries. The source's may be zero or negative.
cdef inline void add_axis(Walk *walk, int64_t size, int64_t target, int64_t source) noexcept nogil:
    add_extent(walk, Extent(size, target * walk.bytes, source * walk.bytes, 0))


cdef inline void dense_strides(const Tensor *tensor, int64_t *strides) noexcept nogil:
    cdef int64_t stride = 1
    cdef int axis
    for axis in range(tensor.rank - 1, -1, -1):
        strides[axis] = stride
        stride *= tensor.shape[axis]


# Puts axes of length 1 in front until there are two.
cdef void ensure_plane(Walk *walk) noexcept nogil
# Moves an axis to the last place but one.
cdef void make_rows(Walk *walk, int axis) noexcept nogil
# Tiles of about `entries` entries, in whole rows where those are short enough.
cdef void tile_by_rows(Tiling *tiling, const Walk *walk, int64_t entries) noexcept nogil
# The walk needs two axes, and no empty one. With `call` NULL, these stay on the calling thread.
cdef void run_tiles(const Call *call, const Walk *walk, const Tiling *tiling, void *target,
                    const void *source, const void *index) noexcept nogil

# Rearranges the walk as it sees fit. What it reads must not overlap what it writes.
cdef void run_copy(const Call *call, Walk *walk, void *target, const void *source) noexcept nogil
cdef void copy_bytes(const Call *call, void *target, const void *source,
                     int64_t bytes) noexcept nogil
# Sets every element of a tensor to the one at `value`, or to zero if that is NULL.
cdef void fill(const Call *call, Tensor *tensor, const void *value) noexcept nogil
# Copies `count` runs of `bytes` bytes, on the calling thread. Steps are in bytes.
cdef void copy_runs(void *target, int64_t target_step, const void *source, int64_t source_step,
                    int64_t count, int64_t bytes) noexcept nogil
# From dense [rows, columns] runs of `bytes` bytes to dense [columns, rows], on the calling thread.
cdef void transpose_runs(void *target, const void *source, int64_t rows, int64_t columns,
                         int64_t bytes) noexcept nogil
cdef const void *zero_element() noexcept nogil
