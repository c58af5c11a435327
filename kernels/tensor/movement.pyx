"""Kernels whose output is one strided reading of their input."""

from libc.stdint cimport INT32_MAX, int64_t

from ortpy._kernels.runtime.core cimport (
    MAX_RANK, Call, Kernel, Tensor, checked_product, describe, expect_rank, expect_tensor,
    item_size, optional_input, read_integers, set_shape, share,
)
from ortpy._kernels.tensor.strided cimport Walk, add_axis, dense_strides, run_copy, start_walk
from ortpy._kernels.tensor.views cimport as_list, read_axes

from ortpy._kernels import errors


cdef struct Plan:
    Walk walk
    int64_t offset  # of the first element read, in bytes


cdef class Rearrangement(Kernel):
    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef const Tensor *x = call.inputs[0]
        if call.outputs[0].buffer != x.buffer:
            run_copy(call, &plan.walk, call.outputs[0].data, <char *>x.data + plan.offset)
        return 0


cdef int plan_reading(Call *call, int rank, const int64_t *sizes, const int64_t *strides,
                      int64_t first) noexcept nogil:
    """Fills the shaped output in order, or makes it a view if that reads one stretch of memory."""
    cdef Plan *plan = <Plan *>call.plan
    cdef Walk *walk = &plan.walk
    cdef Tensor *y = call.outputs[0]
    cdef int64_t targets[2 * MAX_RANK]
    cdef int64_t target = 1
    cdef int axis
    if y.size == 0:
        return 0
    for axis in range(rank - 1, -1, -1):
        targets[axis] = target
        target *= sizes[axis]
    start_walk(walk, item_size(y.dtype))
    for axis in range(rank):
        add_axis(walk, sizes[axis], targets[axis], strides[axis])
    plan.offset = first * walk.bytes
    if walk.rank == 0 or (walk.rank == 1 and walk.axes[0].source == walk.bytes):
        share(y, call.inputs[0], plan.offset)
    return 0


cdef class Transpose(Rearrangement):
    cdef int rank  # -1 to reverse however many axes there are
    cdef int perm[MAX_RANK]

    def __init__(self, perm):
        self.rank = -1 if perm is None else len(perm)
        if self.rank > MAX_RANK or sorted(perm or ()) != list(range(self.rank)):
            raise errors.InvalidGraph(f"perm is {list(perm)}, but must name each axis once")
        for i in range(self.rank):
            self.perm[i] = perm[i]

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t[MAX_RANK] dense, shape, strides
        cdef int i, axis
        expect_rank(x, x.rank if self.rank < 0 else self.rank, "data")
        dense_strides(x, dense)
        for i in range(x.rank):
            axis = x.rank - 1 - i if self.rank < 0 else self.perm[i]
            shape[i], strides[i] = x.shape[axis], dense[axis]
        set_shape(call.outputs[0], x.dtype, x.rank, shape)
        return plan_reading(call, x.rank, shape, strides, 0)


cdef int64_t clamp_slice(int64_t size, int64_t *start, int64_t end, int64_t step) noexcept nogil:
    """Moves `start` onto the axis, and returns how many entries the slice has."""
    cdef int64_t first = start[0] + size if start[0] < 0 else start[0]
    if end == INT32_MAX:  # "all the rest", either way, to exporters whose indices have 32 bits
        end = size if step > 0 else -size - 1
    end += size if end < 0 else 0
    if step > 0:
        start[0], end = min(max(first, 0), size), min(end, size)
        return (end - start[0] - 1) // step + 1 if end > start[0] else 0
    start[0], end = min(max(first, 0), size - 1), max(end, -1)
    return (end - start[0] + 1) // step + 1 if end < start[0] else 0


def slice_range(int64_t size, int64_t start, int64_t end, int64_t step):
    """The positions that a slice takes from an axis of length `size`."""
    count = clamp_slice(size, &start, end, step) if step else 0
    return range(start, start + <object>count * step, step)


cdef int expect_count(int count, int wanted, const char *role) except -1 nogil:
    if count != wanted:
        with gil:
            raise errors.InvalidArgument(f"{role.decode()} has {count} values, but needs {wanted}")
    return 0


cdef class Slice(Rearrangement):
    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t[MAX_RANK] starts, ends, axes, steps, shape, strides
        cdef int64_t axis, first = 0
        expect_tensor(x, "data")
        cdef int i, count = read_integers(call.inputs[1], starts, x.rank, "starts")
        expect_count(read_integers(call.inputs[2], ends, MAX_RANK, "ends"), count, "ends")
        for i in range(x.rank):
            axes[i], steps[i], shape[i] = i, 1, x.shape[i]
        if optional_input(call, 3) != NULL:
            expect_count(read_axes(call.inputs[3], x.rank, axes), count, "axes")
        if optional_input(call, 4) != NULL:
            expect_count(read_integers(call.inputs[4], steps, MAX_RANK, "steps"), count, "steps")
        dense_strides(x, strides)
        for i in range(count):
            axis = axes[i]
            if steps[i] == 0:
                with gil:
                    raise errors.InvalidArgument(f"steps[{i}] is 0")
            shape[axis] = clamp_slice(x.shape[axis], &starts[i], ends[i], steps[i])
            first += starts[i] * strides[axis]
            strides[axis] *= steps[i] if shape[axis] > 1 else 1
        set_shape(call.outputs[0], x.dtype, x.rank, shape)
        return plan_reading(call, x.rank, shape, strides, first)


cdef class Expand(Rearrangement):
    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t[MAX_RANK] wanted, dense, shape, strides
        cdef int64_t size, goal
        cdef int count = read_integers(call.inputs[1], wanted, MAX_RANK, "shape")
        cdef int i, rank = max(count, x.rank)
        dense_strides(x, dense)
        for i in range(1, rank + 1):
            size = x.shape[x.rank - i] if i <= x.rank else 1
            goal = wanted[count - i] if i <= count else 1
            if size != goal and size != 1 and goal != 1:
                with gil:
                    raise errors.InvalidArgument(
                        f"cannot broadcast {describe(x)} to {as_list(wanted, count)}"
                    )
            shape[rank - i] = goal if size == 1 else size
            strides[rank - i] = 0 if size == 1 else dense[x.rank - i]
        set_shape(call.outputs[0], x.dtype, rank, shape)
        return plan_reading(call, rank, shape, strides, 0)


cdef class Tile(Rearrangement):
    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t[MAX_RANK] repeats, dense, shape
        cdef int64_t sizes[2 * MAX_RANK]
        cdef int64_t strides[2 * MAX_RANK]
        cdef int i
        expect_count(read_integers(call.inputs[1], repeats, MAX_RANK, "repeats"), x.rank, "repeats")
        dense_strides(x, dense)
        for i in range(x.rank):
            shape[i] = checked_product(x.shape[i], repeats[i])
            sizes[2 * i], sizes[2 * i + 1] = repeats[i], x.shape[i]
            strides[2 * i], strides[2 * i + 1] = 0, dense[i]
        set_shape(call.outputs[0], x.dtype, x.rank, shape)
        return plan_reading(call, 2 * x.rank, sizes, strides, 0)


cdef class Blocks(Rearrangement):
    """DepthToSpace and SpaceToDepth: each permutes the same six axes.

    They are the batch n, the channel c, a block's row y and column x, and i and j within it.
    """
    cdef int64_t side
    cdef bint to_space
    cdef int channel_axis, row_axis
    cdef int[6] source_order, target_order

    def __init__(self, int64_t side, mode, bint to_space, bint channels_last):
        if side < 1:
            raise errors.InvalidGraph(f"blocksize is {side}, but must be positive")
        if mode not in ("DCR", "CRD"):
            raise errors.InvalidGraph(f"mode is {mode!r}, not DCR or CRD")
        depth = "ijc" if mode == "DCR" else "cij"
        deep, wide = (f"nyx{depth}", "nyixjc") if channels_last else (f"n{depth}yx", "ncyixj")
        self.side, self.to_space = side, to_space
        self.channel_axis, self.row_axis = (3, 1) if channels_last else (1, 2)
        self.source_order = ["ncyxij".index(name) for name in (deep if to_space else wide)]
        self.target_order = ["ncyxij".index(name) for name in (wide if to_space else deep)]

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        expect_rank(x, 4, "input")
        cdef int64_t channels = x.shape[self.channel_axis], side = self.side
        cdef int64_t height = x.shape[self.row_axis], width = x.shape[self.row_axis + 1]
        cdef int64_t area = checked_product(side, side), stride = 1
        cdef int64_t[6] named_sizes, named_strides, sizes, strides, shape
        cdef int i
        if channels % area if self.to_space else height % side or width % side:
            with gil:
                raise errors.InvalidArgument(
                    f"{channels} channels of {height} x {width} do not divide into blocks of "
                    f"{side} x {side}"
                )
        if self.to_space:
            named_sizes[:] = [x.shape[0], channels // area, height, width, side, side]
            channels = channels // area
            height, width = checked_product(height, side), checked_product(width, side)
        else:
            height, width = height // side, width // side
            named_sizes[:] = [x.shape[0], channels, height, width, side, side]
            channels = checked_product(channels, area)
        shape[0], shape[self.channel_axis] = x.shape[0], channels
        shape[self.row_axis], shape[self.row_axis + 1] = height, width
        set_shape(call.outputs[0], x.dtype, 4, shape)
        for i in range(5, -1, -1):
            named_strides[self.source_order[i]] = stride
            stride *= named_sizes[self.source_order[i]] if x.size else 0
        for i in range(6):
            sizes[i] = named_sizes[self.target_order[i]]
            strides[i] = named_strides[self.target_order[i]]
        return plan_reading(call, 6, sizes, strides, 0)
