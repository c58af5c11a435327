# distutils: sources = kernels/native/micro/lookup.c
"""The gathers and the scatters: walks in which a checked index offsets one operand."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from ortpy._kernels.runtime.core cimport (
    BOOL, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, MAX_RANK, UINT8, UINT16, UINT32, UINT64,
    Call, Isa, Kernel, Tensor, active_isa, ceil_div, checked_axis, checked_product, describe,
    expect_rank, expect_tensor, expect_type, item_size, parallel_ranges, reuse, set_shape,
    shape_like, shape_of, share, span, type_name,
)
from ortpy._kernels.tensor.strided cimport (
    Extent, Plane, Tiling, Walk, add_extent, copy_bytes, copy_runs, dense_strides, ensure_plane,
    make_rows, run_tiles, start_walk, tile_by_rows,
)
from ortpy._kernels.tensor.views cimport as_list, integer_at

import numpy as np

from ortpy._kernels import errors


cdef extern from "micro/lookup.h" nogil:
    ctypedef struct Lookup:
        int64_t limit, stride
        bint is_wide

    ctypedef struct BadIndex:
        const char *address
        int64_t value

    ctypedef int (*Indexed)(const Plane *plane, const Lookup *lookup, BadIndex *bad) noexcept nogil

    enum:
        ADD, MULTIPLY, MAXIMUM, MINIMUM
        SIGNED, UNSIGNED, REAL

    ctypedef struct LookupOps:
        Indexed gather, locate, scatter
        Indexed reduce[3][4][4]

    const LookupOps *lookup_for(Isa isa)

cdef extern from * nogil:
    int __builtin_ctz(unsigned int x)
    int __sync_lock_test_and_set(int *lock, int value)
    void __sync_lock_release(int *lock)


cdef enum:
    REPLACE = -1
    TILE_BYTES = 16384
    STRIP_BYTES = 262144  # of data, for a strip of columns that should stay in the core's cache
    LARGEST_STRIP = 4194304
    NARROWEST_STRIP = 256  # bytes; any less, and each row costs a page walk for little data
    CACHE_LINE = 64

REDUCTIONS = {"none": REPLACE, "add": ADD, "mul": MULTIPLY, "max": MAXIMUM, "min": MINIMUM}

cdef const LookupOps *ops = lookup_for(active_isa())


cdef struct Job:
    Walk walk
    Tiling tiling
    Lookup lookup
    Indexed action
    BadIndex bad  # the earliest one found
    int lock
    char *strips  # scratch space, for each worker
    int64_t strip_bytes


def index_error(position, value, axis, limit):
    valid = f" (valid: {-limit} to {limit - 1})" if limit else ""
    where = f"indices[{', '.join(map(str, position))}]" if len(position) else "indices"
    entries = "1 entry" if limit == 1 else f"{limit} entries"
    return errors.InvalidArgument(
        f"{where} is {value}, but axis {axis} of data has {entries}{valid}"
    )


cdef int refuse_index(const Job *job, const Tensor *indices, int axis) except -1 with gil:
    flat = (job.bad.address - <char *>indices.data) // item_size(indices.dtype)
    position = np.unravel_index(flat, shape_of(indices))
    raise index_error(position, job.bad.value, axis, job.lookup.limit)


cdef void act(Job *job, const Plane *tile, const Lookup *lookup) noexcept nogil:
    cdef BadIndex bad
    if job.action(tile, lookup, &bad):
        while __sync_lock_test_and_set(&job.lock, 1):
            pass
        if job.bad.address == NULL or bad.address < job.bad.address:
            job.bad = bad
        __sync_lock_release(&job.lock)


cdef void act_on_tile(void *context, const Plane *tile, int worker) noexcept nogil:
    act(<Job *>context, tile, &(<Job *>context).lookup)


cdef void gather_from_strip(void *context, const Plane *tile, int worker) noexcept nogil:
    """Packs the columns first: in place, a long stride would keep most of them out of the cache."""
    cdef Job *job = <Job *>context
    cdef char *strip = job.strips + worker * job.strip_bytes
    cdef Lookup lookup = job.lookup
    cdef Plane packed = tile[0]
    lookup.stride = tile.columns.size * tile.bytes
    copy_runs(strip, lookup.stride, tile.source, job.lookup.stride, lookup.limit, lookup.stride)
    packed.source = strip
    act(job, &packed, &lookup)


cdef inline void start_job(Job *job, Indexed action, int64_t bytes, int64_t limit, int64_t stride,
                           int index_type) noexcept nogil:
    start_walk(&job.walk, bytes)
    job.lookup = Lookup(limit, stride, index_type == INT64)
    job.action, job.bad.address, job.lock = action, NULL, 0
    job.tiling.task, job.tiling.context = act_on_tile, job
    job.tiling.cost = 0.5 + bytes / 16.0


cdef inline void tile_in_order(Job *job) noexcept nogil:
    ensure_plane(&job.walk)
    tile_by_rows(&job.tiling, &job.walk, TILE_BYTES // job.walk.bytes)


cdef int run_job(const Call *call, Job *job, void *target, const void *source,
                 const Tensor *indices, int axis) except -1 nogil:
    run_tiles(call, &job.walk, &job.tiling, target, source, indices.data)
    return refuse_index(job, indices, axis) if job.bad.address != NULL else 0


cdef inline int expect_operands(const Tensor *data, const Tensor *indices) except -1 nogil:
    expect_tensor(data, "data")
    if indices.dtype != INT32 and indices.dtype != INT64:
        with gil:
            raise errors.InvalidArgument(
                f"indices must be int32 or int64, but is {describe(indices)}"
            )
    return 0


cdef inline int append_dims(int64_t *shape, int rank, const Tensor *x, int begin,
                            int end) noexcept nogil:
    cdef int axis
    for axis in range(begin, end):
        shape[rank + axis - begin] = x.shape[axis]
    return rank + end - begin


cdef void view_one_entry(Tensor *y, const Tensor *data, const Tensor *indices,
                         int64_t limit) noexcept nogil:
    """Leaves a bad index for `run` to report."""
    cdef int64_t index = integer_at(indices, 0)
    if -limit <= index < limit:
        share(y, data, (index + limit if index < 0 else index) * y.size * item_size(y.dtype))


cdef class Gather(Kernel):
    cdef int64_t axis

    def __init__(self, int64_t axis):
        self.axis = axis

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *data = call.inputs[0]
        cdef const Tensor *indices = call.inputs[1]
        cdef int64_t shape[2 * MAX_RANK]
        expect_operands(data, indices)
        cdef int axis = checked_axis(self.axis, data.rank)
        cdef int rank = append_dims(shape, 0, data, 0, axis)
        rank = append_dims(shape, rank, indices, 0, indices.rank)
        rank = append_dims(shape, rank, data, axis + 1, data.rank)
        set_shape(call.outputs[0], data.dtype, rank, shape)
        if indices.size == 1 and span(data, 0, axis) == 1:
            view_one_entry(call.outputs[0], data, indices, data.shape[axis])
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *data = call.inputs[0]
        cdef const Tensor *indices = call.inputs[1]
        if call.outputs[0].buffer == data.buffer:
            return 0
        cdef int axis = checked_axis(self.axis, data.rank)
        cdef int64_t bytes = span(data, axis + 1, data.rank) * item_size(data.dtype)
        cdef int64_t limit = data.shape[axis]
        cdef Job job
        start_job(&job, ops.gather, bytes, limit, bytes, indices.dtype)
        add_extent(&job.walk, Extent(span(data, 0, axis), indices.size * bytes, limit * bytes, 0))
        add_extent(&job.walk, Extent(indices.size, bytes, 0, item_size(indices.dtype)))
        tile_in_order(&job)
        return run_job(call, &job, call.outputs[0].data, data.data, indices, axis)


# GatherElements and ScatterElements

cdef int element_axis(const Tensor *data, const Tensor *indices, int64_t wanted) except -1 nogil:
    expect_operands(data, indices)
    expect_rank(indices, data.rank, "indices")
    cdef int i, axis = checked_axis(wanted, data.rank)
    for i in range(data.rank):
        if i != axis and indices.shape[i] > data.shape[i]:
            with gil:
                raise errors.InvalidArgument(
                    f"along axis {i}, indices has {indices.shape[i]} entries, but data only "
                    f"{data.shape[i]}"
                )
    return axis


cdef int walk_elements(Job *job, Indexed action, const Tensor *data, const Tensor *indices,
                       int axis, bint scatters) noexcept nogil:
    """Returns the place that `axis` has in the walk, or -1 if it has length 1 and so has none."""
    cdef int64_t[MAX_RANK] data_strides, strides
    cdef int64_t bytes = item_size(data.dtype), dense, indexed
    cdef int i, place = -1
    dense_strides(data, data_strides)
    dense_strides(indices, strides)
    start_job(job, action, bytes, data.shape[axis], data_strides[axis] * bytes, indices.dtype)
    for i in range(data.rank):
        dense, indexed = strides[i] * bytes, 0 if i == axis else data_strides[i] * bytes
        add_extent(&job.walk, Extent(indices.shape[i], indexed if scatters else dense,
                                     dense if scatters else indexed,
                                     strides[i] * item_size(indices.dtype)))
        if i == axis and indices.shape[i] > 1:
            place = job.walk.rank - 1
    if place >= 0 and job.walk.rank == 1:
        place = 1
    tile_in_order(job)
    return place


cdef class GatherElements(Kernel):
    cdef int64_t axis

    def __init__(self, int64_t axis):
        self.axis = axis

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Job *job = <Job *>call.plan
        cdef const Tensor *data = call.inputs[0]
        cdef const Tensor *indices = call.inputs[1]
        cdef int place, axis = element_axis(data, indices, self.axis)
        set_shape(call.outputs[0], data.dtype, indices.rank, indices.shape)
        if indices.size:
            place = walk_elements(job, ops.gather, data, indices, axis, False)
            if 0 <= place < job.walk.rank - 1 and tile_in_strips(job, place, call.threads):
                call.scratch_size = call.threads * job.strip_bytes
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *data = call.inputs[0]
        (<Job *>call.plan).strips = call.scratch
        return run_job(call, <Job *>call.plan, call.outputs[0].data, data.data, call.inputs[1],
                       checked_axis(self.axis, data.rank))


cdef bint tile_in_strips(Job *job, int place, int threads) noexcept nogil:
    """Worthwhile if the data outgrows the cache, and most of its cache lines will be read."""
    cdef Extent columns = job.walk.axes[job.walk.rank - 1]
    cdef int64_t limit = job.lookup.limit, bytes = job.walk.bytes, rows = job.walk.axes[place].size
    cdef int64_t width
    if columns.source != bytes or limit * job.lookup.stride <= 2 * STRIP_BYTES:
        return False
    if limit > LARGEST_STRIP // NARROWEST_STRIP or 8 * rows < limit:
        return False
    make_rows(&job.walk, place)
    job.tiling.task, job.tiling.rows = gather_from_strip, rows
    width = min(STRIP_BYTES // limit, columns.size * bytes // threads) // CACHE_LINE * CACHE_LINE
    width = max(width, <int64_t>NARROWEST_STRIP)
    job.tiling.columns, job.strip_bytes = width // bytes, width * limit
    return True


cdef class Scatter(Kernel):
    """Updates that meet in one element are applied in order, on one thread."""
    cdef int reduction

    cdef int choose_reduction(self, reduction) except -1:
        if reduction not in REDUCTIONS:
            raise errors.InvalidGraph(f"{reduction!r} is not a reduction")
        self.reduction = REDUCTIONS[reduction]
        return 0

    cdef Indexed action_for(self, int dtype) except NULL nogil:
        cdef int size = __builtin_ctz(item_size(dtype)), reduction = self.reduction
        if reduction == REPLACE:
            return ops.scatter
        if dtype == FLOAT32 or dtype == FLOAT64:
            return ops.reduce[<int>REAL][size][reduction]
        if dtype == INT8 or dtype == INT16 or dtype == INT32 or dtype == INT64:
            return ops.reduce[<int>SIGNED][size][reduction]
        if dtype == UINT8 or dtype == UINT16 or dtype == UINT32 or dtype == UINT64:
            return ops.reduce[<int>UNSIGNED][size][reduction]
        if dtype == BOOL:
            return ops.reduce[<int>UNSIGNED][0][<int>MAXIMUM if reduction == ADD else reduction]
        with gil:
            raise errors.InvalidArgument(f"updates of type {type_name(dtype)} cannot be reduced")

    cdef int prepare_output(self, Call *call, int rank, const int64_t *shape) except -1 nogil:
        """`shape` is the one that the updates must have."""
        cdef const Tensor *updates = call.inputs[2]
        cdef bint fits = updates.rank == rank
        cdef int axis
        expect_type(updates, call.inputs[0].dtype, "updates")
        for axis in range(min(rank, updates.rank)):
            fits &= updates.shape[axis] == shape[axis]
        if not fits:
            with gil:
                raise errors.InvalidArgument(
                    f"updates must have the shape {as_list(shape, rank)}, "
                    f"but is {describe(updates)}"
                )
        shape_like(call.outputs[0], call.inputs[0])
        reuse(call, 0, call.outputs[0])
        return 0


cdef void copy_data(const Call *call) noexcept nogil:
    cdef const Tensor *data = call.inputs[0]
    if call.outputs[0].buffer != data.buffer:
        copy_bytes(call, call.outputs[0].data, data.data, data.size * item_size(data.dtype))


cdef class ScatterElements(Scatter):
    cdef int64_t axis

    def __init__(self, int64_t axis, reduction):
        self.axis = axis
        self.choose_reduction(reduction)

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *indices = call.inputs[1]
        element_axis(call.inputs[0], indices, self.axis)
        self.prepare_output(call, indices.rank, indices.shape)
        # Empty data leaves `run` out, but has no room for any index.
        return self.run(call) if call.inputs[0].size == 0 else 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *data = call.inputs[0]
        cdef const Tensor *indices = call.inputs[1]
        cdef int place, axis = checked_axis(self.axis, data.rank)
        cdef int64_t width
        cdef Job job
        copy_data(call)
        if indices.size == 0:
            return 0
        place = walk_elements(&job, self.action_for(data.dtype), data, indices, axis, True)
        # A tile spans the whole axis, so no two tiles write the same element.
        if place == job.walk.rank - 1:
            job.tiling.columns = indices.shape[axis]
        elif place >= 0:
            make_rows(&job.walk, place)
            width = ceil_div(job.walk.axes[job.walk.rank - 1].size, call.threads)
            job.tiling.rows, job.tiling.columns = indices.shape[axis], max(width, CACHE_LINE)
        return run_job(call, &job, call.outputs[0].data, call.inputs[2].data, indices, axis)


# GatherND and ScatterND first turn each tuple of indices into a checked offset, in scratch space.

cdef int shape_of_slices(Call *call, int64_t batch_dims, int64_t *shape) except -1 nogil:
    """Writes the shape of all the slices that the tuples address, and returns its rank."""
    cdef const Tensor *data = call.inputs[0]
    cdef const Tensor *indices = call.inputs[1]
    cdef int axis, last = indices.rank - 1
    expect_operands(data, indices)
    if not 0 <= batch_dims <= last or batch_dims + indices.shape[last] > data.rank:
        with gil:
            raise errors.InvalidArgument(
                f"{describe(indices)} does not hold tuples of indices into {describe(data)}"
                + (f" after {batch_dims} batch axes" if batch_dims else "")
            )
    for axis in range(batch_dims):
        if indices.shape[axis] != data.shape[axis]:
            with gil:
                raise errors.InvalidArgument(f"data and indices differ along batch axis {axis}")
    call.scratch_size = checked_product(span(indices, 0, last), sizeof(int64_t))
    append_dims(shape, 0, indices, 0, last)
    return append_dims(shape, last, data, <int>(batch_dims + indices.shape[last]), data.rank)


cdef int64_t locate_tuples(Call *call, int batch_dims) except -1 nogil:
    """Offsets are in bytes from the start of their batch. Returns the bytes in one slice."""
    cdef const Tensor *data = call.inputs[0]
    cdef const Tensor *indices = call.inputs[1]
    cdef int64_t count = span(indices, 0, indices.rank - 1), width = item_size(indices.dtype)
    cdef int i, axis, depth = <int>indices.shape[indices.rank - 1]
    cdef int64_t bytes = item_size(data.dtype)
    cdef Job job
    memset(call.scratch, 0, call.scratch_size)
    for i in range(depth):
        axis = batch_dims + i
        start_job(&job, ops.locate, sizeof(int64_t), data.shape[axis],
                  span(data, axis + 1, data.rank) * bytes, indices.dtype)
        add_extent(&job.walk, Extent(count, sizeof(int64_t), 0, depth * width))
        tile_in_order(&job)
        run_tiles(call, &job.walk, &job.tiling, call.scratch, NULL,
                  <char *>indices.data + i * width)
        if job.bad.address != NULL:
            refuse_index(&job, indices, axis)
    return span(data, batch_dims + depth, data.rank) * bytes


cdef class GatherND(Kernel):
    cdef int64_t batch_dims

    def __init__(self, int64_t batch_dims):
        self.batch_dims = batch_dims

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef int64_t shape[2 * MAX_RANK]
        cdef int rank = shape_of_slices(call, self.batch_dims, shape)
        return set_shape(call.outputs[0], call.inputs[0].dtype, rank, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *data = call.inputs[0]
        cdef int lead = <int>self.batch_dims
        cdef int64_t bytes = locate_tuples(call, lead)
        cdef int64_t count = span(call.inputs[1], lead, call.inputs[1].rank - 1)
        cdef int64_t batch_bytes = span(data, lead, data.rank) * item_size(data.dtype)
        cdef Job job
        start_job(&job, ops.gather, bytes, batch_bytes, 1, INT64)
        add_extent(&job.walk,
                   Extent(span(data, 0, lead), count * bytes, batch_bytes, count * sizeof(int64_t)))
        add_extent(&job.walk, Extent(count, bytes, 0, sizeof(int64_t)))
        tile_in_order(&job)
        run_tiles(call, &job.walk, &job.tiling, call.outputs[0].data, data.data, call.scratch)
        return 0


cdef struct Slices:
    Plane all
    Lookup lookup
    Indexed action


cdef void scatter_own_slices(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    """Applies the updates of slices `begin` to `end` of the output, and passes over the others."""
    cdef const Slices *job = <Slices *>context
    cdef const int64_t *offsets = <const int64_t *>job.all.index
    cdef int64_t first = 0, last, count = job.all.columns.size, bytes = job.all.bytes
    cdef Plane own = job.all
    cdef BadIndex unused
    while first < count:
        last = first
        while last < count and begin * bytes <= offsets[last] < end * bytes:
            last += 1
        if last > first:
            own.source, own.index = job.all.source + first * bytes, <const char *>(offsets + first)
            own.columns.size = last - first
            job.action(&own, &job.lookup, &unused)
        first = last + 1


cdef class ScatterND(Scatter):
    def __init__(self, reduction):
        self.choose_reduction(reduction)

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef int64_t shape[2 * MAX_RANK]
        cdef int rank = shape_of_slices(call, 0, shape)
        self.prepare_output(call, rank, shape)
        if call.inputs[0].size == 0 and call.inputs[2].size:
            with gil:
                raise errors.InvalidArgument("data is empty, so no index into it is valid")
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Tensor *y = call.outputs[0]
        cdef int64_t bytes, count, total = y.size * item_size(y.dtype)
        cdef BadIndex unused
        cdef Slices job
        copy_data(call)
        if call.inputs[2].size == 0:
            return 0
        bytes, count = locate_tuples(call, 0), call.scratch_size // sizeof(int64_t)
        job.action, job.lookup = self.action_for(y.dtype), Lookup(total, 1, True)
        job.all = Plane(<char *>y.data, <char *>call.inputs[2].data, call.scratch,
                        Extent(1, 0, 0, 0), Extent(count, 0, bytes, sizeof(int64_t)), bytes)
        if bytes < 8 * CACHE_LINE:  # too short to repay each thread for reading every offset
            job.action(&job.all, &job.lookup, &unused)
        else:
            parallel_ranges(call, total // bytes, count * bytes / 16.0 * bytes / total,
                            scatter_own_slices, &job)
        return 0
