"""Views of a kernel's operands, worked out for each call from the shapes that it meets."""

from libc.stdint cimport INT64_MAX
from libc.stdlib cimport free, malloc

from ortpy._kernels.runtime.core cimport INT64, item_size
from ortpy._kernels.tensor.reshape_rule cimport resolve_target

cdef extern from * nogil:
    bint __builtin_mul_overflow(int64_t a, int64_t b, int64_t *result)

STEPS = ("Reshape", "ExactReshape", "Expand", "Transpose", "Unsqueeze", "Squeeze", "Slice")
SIZES = ("number", "input", "stage", "item")
STAGE_LIMIT = MAX_STAGES

cdef enum:
    RESHAPE, EXACT_RESHAPE, EXPAND, TRANSPOSE, UNSQUEEZE, SQUEEZE, SLICE

cdef enum:
    NUMBER, INPUT_AXIS, STAGE_AXIS, INPUT_ITEM


cdef class View:
    """Steps are (operator, arguments), and each argument is (kind, which, index).

    An argument is the number `index`, that axis of input or stage `which`, or that element of input
    `which`. A Slice takes an axis, a start and an end. ExactReshape is Reshape with allowzero.
    """

    def __init__(self, steps=()):
        words = []
        for op, arguments in steps:
            words += [STEPS.index(op), len(arguments)]
            for kind, which, index in arguments:
                words += [SIZES.index(kind), which, index]
        self.words = <int64_t *>malloc((len(words) + 1) * sizeof(int64_t))
        if self.words == NULL:
            raise MemoryError
        for i, word in enumerate(words):
            self.words[i] = word
        self.length = len(words)

    def __dealloc__(self):
        free(self.words)

    cdef bint follow(self, const Call *call, Layout *layout, Stages *stages) noexcept nogil:
        cdef int64_t arguments[MAX_RANK]
        cdef const int64_t *word = self.words
        cdef int i, op, count
        while word < self.words + self.length:
            op, count = word[0], word[1]
            if count > MAX_RANK or stages.count == MAX_STAGES or element_total(layout) <= 0:
                return False
            for i in range(count):
                if not read_argument(word + 2 + 3 * i, call, stages, &arguments[i]):
                    return False
            if not take_step(layout, op, count, arguments) or element_total(layout) <= 0:
                return False
            stages.ranks[stages.count] = layout.rank
            for i in range(layout.rank):
                stages.shapes[stages.count][i] = layout.shape[i]
            stages.count += 1
            word += 2 + 3 * count
        return True

    cdef bint follow_back(self, const Call *call, Layout *layout, Stages *stages) noexcept nogil:
        cdef Layout viewed
        cdef Piece pieces[MAX_PIECES]
        cdef int64_t stride = 1
        cdef int i, j, place, count
        if self.length == 0:
            return True
        viewed = layout[0]
        if not self.follow(call, &viewed, stages):
            return False
        count = line_up(&viewed, 0, viewed.rank, pieces)
        # Sorted by their strides before the view, the pieces are in the result's own order again.
        for i in range(count - 1, -1, -1):
            place = 0
            for j in range(count):
                place += pieces[j].stride > pieces[i].stride
            viewed.pieces[place] = Piece(pieces[i].size, stride, 0)
            stride *= pieces[i].size
        return deal_out(layout, viewed.pieces, count)


cdef bint read_argument(const int64_t *word, const Call *call, const Stages *stages,
                        int64_t *value) noexcept nogil:
    cdef int64_t which = word[1], index = word[2]
    cdef const Tensor *tensor
    if word[0] == NUMBER:
        value[0] = index
    elif word[0] == STAGE_AXIS:
        if which >= stages.count or index >= stages.ranks[which]:
            return False
        value[0] = stages.shapes[which][index]
    else:
        tensor = call.inputs[which]
        if word[0] == INPUT_AXIS and index < tensor.rank:
            value[0] = tensor.shape[index]
        elif word[0] == INPUT_ITEM and tensor.dtype == INT64 and index < tensor.size:
            value[0] = (<const int64_t *>tensor.data)[index]
        else:
            return False
    return True


# Or -1, if too large.
cdef int64_t element_total(const Layout *layout) noexcept nogil:
    cdef int64_t total = 1
    cdef int axis
    for axis in range(layout.rank):
        if __builtin_mul_overflow(total, layout.shape[axis], &total):
            return -1
    return total if total < INT64_MAX >> 8 else -1


cdef void dense_layout(Layout *layout, int rank, const int64_t *shape) noexcept nogil:
    cdef int64_t stride = 1
    cdef int axis
    layout.rank, layout.count, layout.offset = rank, 0, 0
    for axis in range(rank - 1, -1, -1):
        layout.shape[axis] = shape[axis]
        if shape[axis] > 1:
            layout.pieces[layout.count] = Piece(shape[axis], stride, axis)
            layout.count += 1
            stride *= shape[axis]


# The pieces of axes `begin` to `end` in order, with neighbours in memory joined.
cdef int line_up(const Layout *layout, int begin, int end, Piece *line) noexcept nogil:
    cdef int axis, i, count = 0
    cdef Piece piece
    for axis in range(begin, end):
        for i in range(layout.count):
            piece = layout.pieces[i]
            if piece.axis == axis:
                if count and line[count - 1].stride == piece.size * piece.stride:
                    count -= 1
                    piece.size *= line[count].size
                line[count] = piece
                count += 1
    return count


# Shares a line of pieces among the layout's axes, cutting them where an axis ends.
cdef bint deal_out(Layout *layout, Piece *line, int count) noexcept nogil:
    cdef int64_t wanted, taken
    cdef int axis, i = 0
    layout.count = 0
    for axis in range(layout.rank):
        wanted = layout.shape[axis]
        while wanted > 1:
            if i == count or layout.count == MAX_PIECES:
                return False
            taken = min(wanted, line[i].size)
            if max(wanted, line[i].size) % taken:
                return False
            wanted //= taken
            line[i].size //= taken
            layout.pieces[layout.count] = Piece(taken, line[i].stride * line[i].size, axis)
            layout.count += 1
            i += line[i].size == 1
    return i == count


cdef bint reshape(Layout *layout, int rank, int64_t *target, bint allowzero) noexcept nogil:
    cdef Piece line[MAX_PIECES]
    cdef int axis, count = line_up(layout, 0, layout.rank, line)
    if resolve_target(layout.shape, layout.rank, target, rank, allowzero) != NULL:
        return False
    layout.rank = rank
    for axis in range(rank):
        layout.shape[axis] = target[axis]
    return deal_out(layout, line, count)


# Axis i of the result is `sources[i]`, or a new one for -1.
cdef void rearrange(Layout *layout, int rank, const int64_t *sources) noexcept nogil:
    cdef int64_t shape[MAX_RANK]
    cdef int places[MAX_RANK]
    cdef int i
    for i in range(rank):
        shape[i] = 1
        if sources[i] >= 0:
            shape[i], places[sources[i]] = layout.shape[sources[i]], i
    for i in range(layout.count):
        layout.pieces[i].axis = places[layout.pieces[i].axis]
    for i in range(rank):
        layout.shape[i] = shape[i]
    layout.rank = rank


cdef bint expand(Layout *layout, int count, const int64_t *target) noexcept nogil:
    cdef int64_t sources[MAX_RANK]
    cdef int rank = max(count, layout.rank), i, axis
    for i in range(rank):
        sources[i] = i - (rank - layout.rank)
    rearrange(layout, rank, sources)
    for i in range(count):
        axis = rank - count + i
        if target[i] != 1 and target[i] != layout.shape[axis]:
            if layout.shape[axis] != 1 or target[i] <= 0 or layout.count == MAX_PIECES:
                return False
            layout.shape[axis] = target[i]
            layout.pieces[layout.count] = Piece(target[i], 0, axis)
            layout.count += 1
    return True


cdef bint cut(Layout *layout, int64_t axis, int64_t start, int64_t end) noexcept nogil:
    cdef Piece line[MAX_PIECES]
    cdef int i, kept = 0
    if not 0 <= axis < layout.rank:
        return False
    cdef int64_t size = layout.shape[axis]
    start = max(start + size, 0) if start < 0 else min(start, size)
    end = max(end + size, 0) if end < 0 else min(end, size)
    if end - start == size:
        return True
    if end <= start or line_up(layout, axis, axis + 1, line) != 1:
        return False
    for i in range(layout.count):
        if layout.pieces[i].axis != axis:
            layout.pieces[kept] = layout.pieces[i]
            kept += 1
    layout.pieces[kept] = Piece(end - start, line[0].stride, axis)
    layout.count, layout.shape[axis] = kept + (end - start > 1), end - start
    layout.offset += start * line[0].stride
    return True


cdef bint take_step(Layout *layout, int op, int count, int64_t *arguments) noexcept nogil:
    cdef int64_t sources[MAX_RANK]
    cdef int rank = layout.rank + (count if op == UNSQUEEZE else 0), named = 0, kept = 0, i
    if op == RESHAPE or op == EXACT_RESHAPE:
        return reshape(layout, count, arguments, op == EXACT_RESHAPE)
    if op == EXPAND:
        return expand(layout, count, arguments)
    if op == SLICE:
        return cut(layout, arguments[0] + (rank if arguments[0] < 0 else 0), arguments[1],
                   arguments[2])
    if rank > MAX_RANK or (op == TRANSPOSE and count != rank):
        return False
    for i in range(count):
        if arguments[i] < 0 and op != TRANSPOSE:
            arguments[i] += rank
        if not 0 <= arguments[i] < rank or named >> arguments[i] & 1:
            return False
        named |= 1 << arguments[i]
    for i in range(rank):
        if op == TRANSPOSE:
            sources[i] = arguments[i]
        elif op == UNSQUEEZE:
            sources[i] = -1 if named >> i & 1 else kept
        elif not named >> i & 1:
            sources[kept] = i
        elif layout.shape[i] != 1:
            return False
        kept += not named >> i & 1
    rearrange(layout, kept if op == SQUEEZE else rank, sources)
    return True


cdef bint broadcast_into(int64_t *shape, int rank, const Layout *layout,
                         int skipped) noexcept nogil:
    cdef int64_t size
    cdef int place
    for place in range(1, rank + 1):
        size = size_from_end(layout, place + skipped)
        if shape[rank - place] == 1:
            shape[rank - place] = size
        elif size != 1 and size != shape[rank - place]:
            return False
    return True


cdef bint single_stride(const Layout *layout, int place, int64_t *stride) noexcept nogil:
    cdef Piece line[MAX_PIECES]
    cdef int count = line_up(layout, layout.rank - place, layout.rank - place + 1, line)
    stride[0] = line[0].stride if count else 0
    return count <= 1


cdef bint stack_matrices(Matrices *matrices, const Tensor *tensor, const Layout *layout, int rank,
                         const int64_t *leading) noexcept nogil:
    cdef Piece line[MAX_PIECES + 1]
    cdef int64_t size
    cdef int i, axis, count, last = -1
    for axis in range(rank):
        i = layout.rank - 2 - rank + axis
        count, size = line_up(layout, i, i + 1, line), size_from_end(layout, rank + 2 - axis)
        if 0 < size < leading[axis]:
            line[count] = Piece(leading[axis] // size, 0, axis)
            count += 1
        for i in range(count):
            if last >= 0 and matrices.strides[last] == line[i].size * line[i].stride:
                line[i].size *= matrices.sizes[last]
            elif last == MAX_RANK - 1:
                return False
            else:
                last += 1
            matrices.sizes[last], matrices.strides[last] = line[i].size, line[i].stride
    matrices.count = last + 1
    matrices.data = <char *>tensor.data + layout.offset * item_size(tensor.dtype)
    return single_stride(layout, 2, &matrices.stride) and single_stride(layout, 1, &matrices.step)
