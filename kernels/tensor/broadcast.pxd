# Walks an output in blocks, and presents each broadcast operand as a dense block of that length.

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport MAX_RANK, Tensor


cdef enum:
    BLOCK_BYTES = 4096  # of the widest operand
    READER_BYTES = 6272  # a block and a half, and room for fills to overshoot
    GRAIN = 64  # threads divide the output at multiples of this many elements

# How an operand is read during one period.
cdef enum Access:
    DIRECT  # from its own memory
    CONSTANT  # one value, repeated in the buffer
    TILED  # a short pattern, repeated in the buffer
    GATHERED  # copied into the buffer for each block


# The output's axes are merged into groups, innermost first, along which the operand by turns
# moves and stays.
cdef struct Reader:
    const char *data
    char *buffer
    const char *first  # where the current period's values are
    int64_t start, end  # of the current period, as positions in the output
    int64_t period, filled
    int64_t tile  # the length of what a TILED operand repeats
    Access access
    int item, groups
    bint inner_moves
    int64_t lengths[MAX_RANK]


cdef int broadcast_shape(Tensor *y, int dtype, Tensor **operands, int count,
                         int least_rank) except -1 nogil
# `buffer` has READER_BYTES. A constant is repeated `fill` times at most, and a block has `block`
# elements at most.
cdef void open_reader(Reader *reader, const Tensor *x, const Tensor *y, char *buffer,
                      int64_t block, int64_t fill) noexcept nogil
cdef void enter_period(Reader *reader, int64_t position) noexcept nogil
cdef void gather(Reader *reader, int64_t position, int64_t count) noexcept nogil


# Where the block that starts at `position` ends: at `limit`, or with an operand's period.
cdef inline int64_t block_end(Reader *readers, int count, int64_t position,
                              int64_t limit) noexcept nogil:
    cdef int i
    for i in range(count):
        if position >= readers[i].end:
            enter_period(&readers[i], position)
        limit = min(limit, readers[i].end)
    return limit


cdef inline const char *read_block(Reader *reader, int64_t position, int64_t count) noexcept nogil:
    if reader.access == DIRECT:
        return reader.first + (position - reader.start) * reader.item
    if reader.access == TILED:
        return reader.buffer + (position - reader.start) % reader.tile * reader.item
    if reader.access == GATHERED:
        gather(reader, position, count)
    return reader.buffer


cdef inline char *aligned(void *memory) noexcept nogil:
    return <char *>((<size_t>memory + 63) // 64 * 64)
