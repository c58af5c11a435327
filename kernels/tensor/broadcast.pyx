"""Broadcasting, for every element type."""

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from ortpy._kernels.runtime.core cimport item_size, set_shape, shape_of

from ortpy._kernels import errors


cdef enum:
    LONG_PERIOD = 96  # shorter periods cost more in short blocks than gathering does


cdef int refuse_shapes(Tensor **operands, int count) except -1 with gil:
    shapes = " and ".join([str(shape_of(operands[i])) for i in range(count) if operands[i].rank])
    raise errors.InvalidArgument(f"the shapes {shapes} cannot be broadcast together")


cdef int broadcast_shape(Tensor *y, int dtype, Tensor **operands, int count,
                         int least_rank) except -1 nogil:
    cdef int64_t shape[MAX_RANK]
    cdef int64_t *aligned_shape
    cdef int rank = least_rank
    cdef int i, axis
    for i in range(count):
        rank = max(rank, operands[i].rank)
    for axis in range(rank):
        shape[axis] = 1
    for i in range(count):
        aligned_shape = shape + rank - operands[i].rank
        for axis in range(operands[i].rank):
            if aligned_shape[axis] == 1:
                aligned_shape[axis] = operands[i].shape[axis]
            elif operands[i].shape[axis] != 1 and operands[i].shape[axis] != aligned_shape[axis]:
                refuse_shapes(operands, count)
    return set_shape(y, dtype, rank, shape)


cdef void group_axes(Reader *reader, const Tensor *x, const Tensor *y) noexcept nogil:
    cdef int axis, missing = y.rank - x.rank
    cdef bint moves, moved = False
    reader.groups = 0
    for axis in range(y.rank - 1, -1, -1):
        if y.shape[axis] == 1:
            continue
        moves = axis >= missing and x.shape[axis - missing] != 1
        if reader.groups == 0:
            reader.inner_moves = moves
        if reader.groups == 0 or moves != moved:
            reader.lengths[reader.groups] = 1
            reader.groups += 1
        reader.lengths[reader.groups - 1] *= y.shape[axis]
        moved = moves


cdef void open_reader(Reader *reader, const Tensor *x, const Tensor *y, char *buffer,
                      int64_t block, int64_t fill) noexcept nogil:
    reader.data, reader.buffer, reader.item = <const char *>x.data, buffer, item_size(x.dtype)
    if x.size == y.size:
        reader.access, reader.first, reader.start, reader.end = DIRECT, reader.data, 0, y.size
        return
    group_axes(reader, x, y)
    cdef int64_t run = reader.lengths[0]
    cdef int tiled_groups = 1 if reader.inner_moves else 2  # one that stays must follow them
    reader.end, reader.tile = 0, run
    if not reader.inner_moves and reader.groups > 2 and run < LONG_PERIOD:
        reader.tile *= reader.lengths[1]  # as [8, 1] is in [8192, 8, 2]
    if (reader.inner_moves or reader.tile > run) and reader.tile <= block // 2:
        reader.access, reader.period = TILED, reader.tile * reader.lengths[tiled_groups]
        reader.filled = min(reader.period, block + reader.tile)
    elif reader.inner_moves:
        reader.access, reader.period = DIRECT, run
    else:
        reader.access, reader.period, reader.filled = CONSTANT, run, min(run, fill)
    if reader.period < min(<int64_t>LONG_PERIOD, y.size):
        reader.access, reader.period = GATHERED, y.size


# Returns the operand's offset at a position of the output, and that position's index in each group.
cdef inline int64_t locate(const Reader *reader, int64_t position, int64_t *indices,
                           int64_t *strides) noexcept nogil:
    cdef int64_t offset = 0, stride = 1
    cdef int group
    for group in range(reader.groups):
        indices[group], strides[group] = 0, 0
        if position:
            indices[group] = position % reader.lengths[group]
            position //= reader.lengths[group]
        if (group % 2 == 0) == reader.inner_moves:
            strides[group] = stride
            offset += indices[group] * stride
            stride *= reader.lengths[group]
    return offset


# Writes in units of 16 bytes, so up to 15 beyond the end.
cdef inline void repeat_item(char *target, const char *item, int size,
                             int64_t count) noexcept nogil:
    cdef uint64_t pattern[2]
    cdef int64_t i
    if size == 4:
        pattern[0] = (<const uint32_t *>item)[0] * 0x100000001ULL
    elif size == 2:
        pattern[0] = (<const uint16_t *>item)[0] * 0x1000100010001ULL
    elif size == 1:
        pattern[0] = (<const uint8_t *>item)[0] * 0x101010101010101ULL
    else:
        memcpy(pattern, item, 8)
    pattern[1] = (<const uint64_t *>item)[1] if size == 16 else pattern[0]
    memcpy(target, pattern, 16)
    for i in range(16, count * size - 16, 32):
        memcpy(target + i, pattern, 16)
        memcpy(target + i + 16, pattern, 16)
    if count * size > 16:
        memcpy(target + (count * size - 1) // 16 * 16, pattern, 16)


cdef void repeat_each(char *target, const char *items, int size, int64_t count,
                      int64_t times) noexcept nogil:
    cdef int64_t i
    if size == 4:  # in loops of their own, the common sizes are constants
        for i in range(count):
            repeat_item(target + i * times * 4, items + i * 4, 4, times)
    elif size == 8:
        for i in range(count):
            repeat_item(target + i * times * 8, items + i * 8, 8, times)
    else:
        for i in range(count):
            repeat_item(target + i * times * size, items + i * size, size, times)


cdef void enter_period(Reader *reader, int64_t position) noexcept nogil:
    cdef int64_t indices[MAX_RANK]
    cdef int64_t strides[MAX_RANK]
    cdef int64_t done, wanted
    reader.start = position - position % reader.period if position else 0
    reader.end = reader.start + reader.period
    reader.first = reader.data + locate(reader, reader.start, indices, strides) * reader.item
    if reader.access == CONSTANT:
        repeat_item(reader.buffer, reader.first, reader.item, reader.filled)
    elif reader.access == TILED:
        done, wanted = reader.tile * reader.item, reader.filled * reader.item
        if reader.inner_moves:
            memcpy(reader.buffer, reader.first, done)
        else:
            repeat_each(reader.buffer, reader.first, reader.item, reader.lengths[1],
                        reader.lengths[0])
        while done < wanted:
            memcpy(reader.buffer + done, reader.buffer, min(done, wanted - done))
            done *= 2


# A short run is two pieces that may overlap, which costs less than a call to memcpy.
cdef inline void copy_run(char *target, const char *source, int64_t size) noexcept nogil:
    if 4 <= size <= 8:
        memcpy(target, source, 4)
        memcpy(target + size - 4, source + size - 4, 4)
    elif 8 < size <= 16:
        memcpy(target, source, 8)
        memcpy(target + size - 8, source + size - 8, 8)
    elif 16 < size <= 32:
        memcpy(target, source, 16)
        memcpy(target + size - 16, source + size - 16, 16)
    else:
        memcpy(target, source, size)


cdef void gather(Reader *reader, int64_t position, int64_t count) noexcept nogil:
    """Each round takes part of a run, or whole runs up to the end of the second group."""
    cdef int64_t indices[MAX_RANK]
    cdef int64_t strides[MAX_RANK]
    cdef int64_t offset = locate(reader, position, indices, strides)
    cdef int64_t length = reader.lengths[0], skipped = indices[0], run, runs, i
    cdef char *target = reader.buffer
    cdef const char *source
    cdef int group, item = reader.item
    while True:
        run, runs = min(length - skipped, count), 1
        if run == length:
            runs = reader.lengths[1] - indices[1]
            runs = runs if runs * run <= count else count // run
        source = reader.data + offset * item
        if reader.inner_moves:
            for i in range(runs):
                copy_run(target + i * run * item, source, run * item)
        else:
            repeat_each(target, source, item, runs, run)
        target += runs * run * item
        count -= runs * run
        if count == 0:
            return
        offset += (runs - 1) * strides[1] - skipped * strides[0]
        indices[1], skipped = indices[1] + runs - 1, 0
        for group in range(1, reader.groups):
            indices[group] += 1
            offset += strides[group]
            if indices[group] < reader.lengths[group]:
                break
            offset -= indices[group] * strides[group]
            indices[group] = 0
