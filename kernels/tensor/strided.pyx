# distutils: sources = kernels/native/micro/copy.c
"""Walks over strided axes, and the copy that is built on them."""

from libc.string cimport memcpy

from ortpy._kernels.runtime.core cimport Isa, active_isa, ceil_div, item_size, parallel_ranges


cdef extern from "micro/copy.h" nogil:
    ctypedef struct CopyOps:
        void (*copy)(const Plane *plane) noexcept nogil
        void (*transpose)(const Plane *plane) noexcept nogil
    const CopyOps *copy_for(Isa isa)


cdef enum:
    TILE_BYTES = 32768
    SQUARE_SIDE = 64  # of a transposed tile, so that whole cache lines are read and written
    BYTES_PER_NANOSECOND = 32

cdef const CopyOps *ops = copy_for(active_isa())
cdef int64_t[2] ZERO = [0, 0]


cdef struct Job:
    Walk *walk
    const Tiling *tiling
    Plane whole
    int64_t row_tiles, column_tiles


cdef inline void advance(Plane *plane, const Extent *axis, int64_t steps) noexcept nogil:
    plane.target += steps * axis.target
    plane.source += steps * axis.source
    plane.index += steps * axis.index


cdef void run_tile_range(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Job *job = <Job *>context
    cdef const Extent *axes = job.walk.axes
    cdef const Tiling *tiling = job.tiling
    cdef Plane tile, plane = job.whole
    cdef int64_t position[2 * MAX_RANK]
    cdef int64_t column = begin % job.column_tiles * tiling.columns
    cdef int64_t row = begin // job.column_tiles % job.row_tiles * tiling.rows
    cdef int64_t rest = begin // job.column_tiles // job.row_tiles
    cdef int axis, outer_rank = job.walk.rank - 2
    for axis in range(outer_rank - 1, -1, -1):
        position[axis], rest = rest % axes[axis].size, rest // axes[axis].size
        advance(&plane, &axes[axis], position[axis])
    for _ in range(end - begin):
        tile = plane
        advance(&tile, &plane.rows, row)
        advance(&tile, &plane.columns, column)
        tile.rows.size = min(tiling.rows, plane.rows.size - row)
        tile.columns.size = min(tiling.columns, plane.columns.size - column)
        tiling.task(tiling.context, &tile, worker)
        column += tiling.columns
        if column < plane.columns.size:
            continue
        column, row = 0, row + tiling.rows
        if row < plane.rows.size:
            continue
        row = 0
        for axis in range(outer_rank - 1, -1, -1):
            position[axis] += 1
            advance(&plane, &axes[axis], 1)
            if position[axis] < axes[axis].size:
                break
            position[axis] = 0
            advance(&plane, &axes[axis], -axes[axis].size)


cdef void run_tiles(const Call *call, const Walk *walk, const Tiling *tiling, void *target,
                    const void *source, const void *index) noexcept nogil:
    cdef Extent rows = walk.axes[walk.rank - 2], columns = walk.axes[walk.rank - 1]
    cdef int64_t count, planes = 1
    cdef int axis
    cdef Job job
    job.whole.target, job.whole.source = <char *>target, <char *>source
    job.whole.index, job.whole.bytes = <char *>index, walk.bytes
    job.whole.rows = rows
    job.whole.columns = columns
    if walk.rank == 2 and rows.size <= tiling.rows and columns.size <= tiling.columns:
        tiling.task(tiling.context, &job.whole, 0)
        return
    job.walk, job.tiling = <Walk *>walk, tiling
    job.row_tiles = ceil_div(rows.size, tiling.rows)
    job.column_tiles = ceil_div(columns.size, tiling.columns)
    for axis in range(walk.rank - 2):
        planes *= walk.axes[axis].size
    count = planes * job.row_tiles * job.column_tiles
    if call == NULL:
        run_tile_range(&job, 0, count, 0)
    else:
        parallel_ranges(call, count, tiling.cost * planes * rows.size * columns.size / count,
                        run_tile_range, &job)


cdef void ensure_plane(Walk *walk) noexcept nogil:
    while walk.rank < 2:
        walk.axes[1] = walk.axes[0]
        walk.axes[0] = Extent(1, 0, 0, 0)
        walk.rank += 1


cdef void make_rows(Walk *walk, int axis) noexcept nogil:
    cdef Extent rows = walk.axes[axis]
    cdef int i
    for i in range(axis, walk.rank - 2):
        walk.axes[i] = walk.axes[i + 1]
    walk.axes[walk.rank - 2] = rows


cdef void tile_by_rows(Tiling *tiling, const Walk *walk, int64_t entries) noexcept nogil:
    tiling.columns = max(1, min(entries, walk.axes[walk.rank - 1].size))
    tiling.rows = max(1, entries // tiling.columns)


cdef void copy_tile(void *context, const Plane *tile, int worker) noexcept nogil:
    ops.copy(tile)


cdef void transpose_tile(void *context, const Plane *tile, int worker) noexcept nogil:
    ops.transpose(tile)


cdef void copy_long_rows(void *context, const Plane *tile, int worker) noexcept nogil:
    copy_runs(tile.target, tile.rows.target, tile.source, tile.rows.source, tile.rows.size,
              tile.columns.size * tile.bytes)


cdef inline bint is_dense(const Extent *axis, int64_t bytes) noexcept nogil:
    return axis.target == bytes and axis.source == bytes


cdef bint arrange_transpose(Walk *walk) noexcept nogil:
    """Makes the axis along which the source is dense the rows, if the target's is the columns."""
    cdef int64_t bytes = walk.bytes
    cdef const Extent *columns = &walk.axes[walk.rank - 1]
    cdef int axis
    if bytes > 8 or bytes & (bytes - 1) or columns.target != bytes or columns.source == 0:
        return False
    for axis in range(walk.rank - 1):
        if walk.axes[axis].source == bytes:
            make_rows(walk, axis)
            return True
    return False


cdef void run_copy(const Call *call, Walk *walk, void *target, const void *source) noexcept nogil:
    cdef Extent *last = walk.axes + walk.rank - 1
    cdef int64_t entries
    cdef Tiling tiling
    cdef int axis
    for axis in range(walk.rank):
        if walk.axes[axis].size == 0:
            return
    if walk.rank and is_dense(last, walk.bytes) and last.size * walk.bytes <= TILE_BYTES:
        walk.bytes *= last.size
        walk.rank -= 1
    if walk.rank == 0:
        memcpy(target, source, walk.bytes)
        return
    ensure_plane(walk)
    entries = TILE_BYTES // walk.bytes
    tiling.cost, tiling.task = <double>walk.bytes / <int>BYTES_PER_NANOSECOND, copy_tile
    if is_dense(&walk.axes[walk.rank - 1], walk.bytes):
        tiling.task = copy_long_rows
        tile_by_rows(&tiling, walk, 2 * entries)
    elif arrange_transpose(walk):
        tiling.cost, tiling.task = 2 * tiling.cost, transpose_tile
        tiling.columns = entries // min(walk.axes[walk.rank - 2].size, <int64_t>SQUARE_SIDE)
        tiling.columns -= tiling.columns % SQUARE_SIDE
        tiling.columns = min(tiling.columns, walk.axes[walk.rank - 1].size)
        tiling.rows = entries // tiling.columns // SQUARE_SIDE * SQUARE_SIDE or SQUARE_SIDE
    else:
        tiling.cost += 0.2 if walk.axes[walk.rank - 1].source else 0
        tile_by_rows(&tiling, walk, entries)
    run_tiles(call, walk, &tiling, target, source, NULL)


cdef void copy_bytes(const Call *call, void *target, const void *source,
                     int64_t bytes) noexcept nogil:
    cdef Walk walk
    start_walk(&walk, 1)
    add_axis(&walk, bytes, 1, 1)
    run_copy(call, &walk, target, source)


cdef void fill(const Call *call, Tensor *tensor, const void *value) noexcept nogil:
    cdef Walk walk
    start_walk(&walk, item_size(tensor.dtype))
    add_axis(&walk, tensor.size, 1, 0)
    run_copy(call, &walk, tensor.data, value if value != NULL else zero_element())


cdef void copy_runs(void *target, int64_t target_step, const void *source, int64_t source_step,
                    int64_t count, int64_t bytes) noexcept nogil:
    cdef Plane plane
    plane.target, plane.source, plane.bytes = <char *>target, <char *>source, bytes
    plane.rows = Extent(1, 0, 0, 0)
    plane.columns = Extent(count, target_step, source_step, 0)
    if bytes:
        ops.copy(&plane)


cdef void transpose_runs(void *target, const void *source, int64_t rows, int64_t columns,
                         int64_t bytes) noexcept nogil:
    cdef Plane plane
    plane.target, plane.source, plane.bytes = <char *>target, <char *>source, bytes
    plane.rows = Extent(columns, rows * bytes, bytes, 0)
    plane.columns = Extent(rows, bytes, columns * bytes, 0)
    if bytes <= 8 and not bytes & (bytes - 1):
        ops.transpose(&plane)
    else:
        ops.copy(&plane)


cdef const void *zero_element() noexcept nogil:
    return ZERO
