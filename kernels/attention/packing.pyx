"""Copies rows between a padded batch and its packed form, which packing.pxd describes.

In a call whose batch is not packed, both kernels pass their input on as it is.
"""

from libc.string cimport memcpy, memset

from ortpy._kernels.attention.operands cimport MAX_PIECES, Piece
from ortpy._kernels.runtime.core cimport (
    MAX_RANK, Call, Kernel, checked_product, expect_tensor, item_size, parallel_ranges, retain,
    set_shape, shape_of, span,
)

from ortpy._kernels import errors

cdef enum:
    BYTES_PER_NANOSECOND = 16


# A tensor as [outer, batch, middle, position, row], or with batch and position swapped. In bytes.
cdef struct Strides:
    int64_t outer, batch, middle, position

cdef struct Copy:
    const LiveRows *rows
    char *padded
    char *packed
    Strides padded_strides, packed_strides
    int64_t outers, middles, row_bytes
    bint unpacks, clears, hides_padding


cdef Strides strides_of(const Copy *copy, int64_t batch, int64_t length,
                        bint batch_first) noexcept nogil:
    cdef int64_t middle = (length if batch_first else batch) * copy.row_bytes
    cdef int64_t first = copy.middles * middle
    if batch_first:
        return Strides(batch * first, first * (batch > 1), middle, copy.row_bytes * (length > 1))
    return Strides(length * first, copy.row_bytes * (batch > 1), middle, first * (length > 1))


# `packed` has the packed shape. The batch may share its axis with what follows it, such as heads.
cdef void measure(Copy *copy, const Tensor *packed, int batch_axis, int axis, int64_t batch,
                  int64_t length) noexcept nogil:
    cdef bint batch_first = batch_axis <= axis
    copy.outers = span(packed, 0, min(batch_axis, axis))
    if batch_first:
        copy.middles = span(packed, batch_axis, axis)
        copy.row_bytes = span(packed, axis + 1, packed.rank) * item_size(packed.dtype)
    else:
        copy.middles = span(packed, axis + 1, batch_axis)
        copy.row_bytes = span(packed, batch_axis, packed.rank) * item_size(packed.dtype)
    copy.padded_strides = strides_of(copy, batch, length, batch_first)
    copy.packed_strides = strides_of(copy, 1, copy.rows.count, batch_first)


cdef void copy_sequence(const Copy *copy, char *padded, char *packed,
                        int64_t sequence) noexcept nogil:
    cdef const int64_t *starts = starts_of(copy.rows)
    cdef const int64_t *positions = positions_of(copy.rows)
    cdef int64_t row, position, cleared = 0, size = copy.row_bytes
    cdef int64_t stride = copy.padded_strides.position, step = copy.packed_strides.position
    for row in range(starts[sequence], starts[sequence + 1]):
        if not copy.unpacks:
            memcpy(packed + row * step, padded + positions[row] * stride, size)
        elif not (copy.hides_padding and padding_flags_of(copy.rows)[row]):
            for position in range(cleared, positions[row] if copy.clears else 0):
                memset(padded + position * stride, 0, size)
            memcpy(padded + positions[row] * stride, packed + row * step, size)
            cleared = positions[row] + 1
    for position in range(cleared, copy.rows.length if copy.clears else 0):
        memset(padded + position * stride, 0, size)


cdef void copy_sequences(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Copy *copy = <const Copy *>context
    cdef Strides wide = copy.padded_strides, tight = copy.packed_strides
    cdef int64_t sequence, i, j
    for sequence in range(begin, end):
        for i in range(copy.outers):
            for j in range(copy.middles):
                copy_sequence(
                    copy, copy.padded + i * wide.outer + sequence * wide.batch + j * wide.middle,
                    copy.packed + i * tight.outer + j * tight.middle, sequence,
                )


cdef int refuse(const Tensor *x, const LiveRows *rows) except -1 with gil:
    raise errors.InvalidArgument(
        f"a tensor of shape {shape_of(x)} does not belong to a batch of {rows.batch} sequences "
        f"of length {rows.length}"
    )


cdef class RowCopier(Kernel):
    """Its inputs are a tensor, with the batch and the positions on these axes, and the rows."""
    cdef int batch_axis, axis

    def __init__(self, int batch_axis, int axis):
        self.batch_axis, self.axis = batch_axis, axis

    # Shapes the output, and fills in the rest of the copy. `shape` starts as that of x.
    cdef int plan_copy(self, Copy *copy, const Tensor *x, Tensor *output,
                       int64_t *shape) except -1 nogil:
        return refuse(x, copy.rows)

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Copy *copy = <Copy *>call.plan
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t shape[MAX_RANK]
        copy.rows = live_rows(call.inputs[1])
        if copy.rows == NULL:
            retain(call.outputs[0], x)
            return 0
        expect_tensor(x, "x")
        if x.rank <= max(self.batch_axis, self.axis):
            refuse(x, copy.rows)
        memcpy(shape, x.shape, x.rank * sizeof(int64_t))
        return self.plan_copy(copy, x, call.outputs[0], shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Copy *copy = <Copy *>call.plan
        cdef const Tensor *output = call.outputs[0]
        if copy.rows == NULL:
            return 0
        copy.padded, copy.packed = <char *>call.inputs[0].data, <char *>output.data
        if copy.unpacks:
            copy.padded, copy.packed = copy.packed, copy.padded
        cdef double size = output.size * item_size(output.dtype)
        parallel_ranges(call, copy.rows.batch, size / copy.rows.batch / BYTES_PER_NANOSECOND,
                        copy_sequences, copy)
        return 0


cdef class PackRows(RowCopier):
    """The live rows of x, whose two axes of batch and position may each be broadcast."""

    cdef int plan_copy(self, Copy *copy, const Tensor *x, Tensor *output,
                       int64_t *shape) except -1 nogil:
        cdef int64_t batch = x.shape[self.batch_axis], length = x.shape[self.axis]
        if batch not in (1, copy.rows.batch) or length not in (1, copy.rows.length):
            refuse(x, copy.rows)
        shape[self.batch_axis], shape[self.axis] = 1, copy.rows.count
        set_shape(output, x.dtype, x.rank, shape)
        measure(copy, output, self.batch_axis, self.axis, batch, length)
        copy.unpacks = copy.clears = False
        return 0


cdef class UnpackRows(RowCopier):
    """Puts packed rows back in their places. The two axes are the same one for [B * S, ...].

    The other rows are zeros if it `clears`, and otherwise must not be read. If it `hides_padding`,
    rows of padding that were computed for another reader count among those others.
    """
    cdef bint clears, hides_padding

    def __init__(self, int batch_axis, int axis, bint clears, bint hides_padding):
        super().__init__(batch_axis, axis)
        self.clears, self.hides_padding = clears, hides_padding

    cdef int plan_copy(self, Copy *copy, const Tensor *x, Tensor *output,
                       int64_t *shape) except -1 nogil:
        if x.shape[self.axis] != copy.rows.count:
            refuse(x, copy.rows)
        shape[self.axis] = copy.rows.length
        shape[self.batch_axis] = checked_product(shape[self.batch_axis], copy.rows.batch)
        set_shape(output, x.dtype, x.rank, shape)
        measure(copy, x, self.batch_axis, self.axis, copy.rows.batch, copy.rows.length)
        copy.unpacks, copy.clears, copy.hides_padding = True, self.clears, self.hides_padding
        return 0


cdef int pretend_padded(Layout *layout, const LiveRows *rows, int place) except -1 nogil:
    cdef int i
    if (layout.rank < 3 or layout.shape[layout.rank - place] != rows.count
            or layout.count == MAX_PIECES):
        with gil:
            raise errors.InvalidArgument("attention's operands do not belong to one batch")
    layout.shape[layout.rank - place] = rows.length
    if rows.batch > 1:
        layout.shape[0] = checked_product(layout.shape[0], rows.batch)
        for i in range(layout.count, 0, -1):
            layout.pieces[i] = layout.pieces[i - 1]
        layout.pieces[0] = Piece(rows.batch, 0, 0)
        layout.count += 1
    return 0


cdef void close_up_mask(const void **rows, int count, int64_t step, int64_t size,
                        const int64_t *positions, int64_t keys, char *space) noexcept nogil:
    cdef const void *source = NULL
    cdef int64_t key
    cdef int row
    for row in range(count):
        if rows[row] == source:
            rows[row] = rows[row - 1]
            continue
        source, rows[row] = rows[row], space
        if size == 1:
            for key in range(keys):
                space[key] = (<const char *>source)[positions[key] * step]
        else:
            for key in range(keys):
                (<float *>space)[key] = (<const float *>source)[positions[key] * step]
        space += keys * size
