"""Finds the rows of a padded batch that an encoder must compute, from the values of its masks.

A row is live if something after the encoder reads it, or if a live query gives its key any weight.
So a classifier that reads position 0 of a left-padded text keeps that one row of padding, and a
query whose keys are all masked alike keeps them all, because its softmax spreads over them.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memset

from ortpy._kernels.attention.packing cimport LiveRows, padding_flags_of, positions_of, starts_of
from ortpy._kernels.runtime.core cimport (
    BOOL, FLOAT32, INT64, Call, Kernel, Tensor, checked_product, checked_sum, item_size, set_shape,
    span,
)

ROLES = ("tokens", "operand", "nonzero", "zero", "numbers", "mask", "further mask")

cdef enum:
    TOKENS, OPERAND, NONZERO, ZERO, NUMBERS, MASK, FURTHER_MASK

cdef enum:
    MAX_MASKS = 3
    # A key whose mask is this far below another's weighs nothing. The mildest mask in use is
    # -10000, which leaves room for position biases and for the scores themselves.
    HIDING_GAP = 5000

cdef enum:
    DEAD, PENDING, DONE  # a row's state; a pending one has yet to mark the keys that it sees


cdef struct Operand:
    int role
    int batch_axis, axis  # negative if it lacks the axis
    # For a mask: its rule, as in attention.h, and how many heads share the batch's axis.
    bint keeps, replaces
    float fill
    int64_t folded_heads
    # For the first mask of an attention:
    bint has_packed_queries, is_causal, zeroes_hidden_rows

# One sequence's part of a mask, as [heads, queries, keys]. A size of 1 is broadcast.
cdef struct Mask:
    const Operand *rule
    const char *data
    bint is_boolean
    int64_t heads, queries, row_bytes

cdef struct Masks:
    Mask masks[MAX_MASKS]
    int count
    int64_t heads, queries

cdef struct Search:
    int64_t length, live
    uint8_t *states
    uint8_t *shown  # some query sees the key, so it is no padding
    uint8_t *seen
    uint8_t *seen_by_all_masks
    float *terms


cdef class FindLiveRows(Kernel):
    """`operands` says what each input is, in tuples that follow the fields of Operand.

    "tokens" comes first and gives the sizes. An "operand" is one that will be packed. "nonzero",
    "zero" and "numbers" name the rows that are read: where a tensor is so, or by b * S + s. Each
    "mask" starts the masks of one attention. If it `shows_padding`, all rows but padding are read.

    Where a shape is not as expected nothing is packed, and the steps meet it as they would have.
    """
    cdef Operand *operands
    cdef int count
    cdef bint shows_padding

    def __init__(self, operands, bint shows_padding):
        self.count, self.shows_padding = len(operands), shows_padding
        self.operands = <Operand *>calloc(self.count + 1, sizeof(Operand))
        if self.operands == NULL:
            raise MemoryError
        for i, (role, batch_axis, axis, keeps, replaces, fill, *rest) in enumerate(operands):
            self.operands[i] = Operand(ROLES.index(role), batch_axis, axis, keeps, replaces, fill,
                                       rest[0], rest[1], rest[2], rest[3])

    def __dealloc__(self):
        free(self.operands)

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef LiveRows *rows = <LiveRows *>call.plan
        cdef const Tensor *tokens = call.inputs[0]
        cdef int64_t size = sizeof(LiveRows) // sizeof(int64_t)
        cdef int i
        rows.batch = size_along(tokens, self.operands[0].batch_axis)
        rows.length = size_along(tokens, self.operands[0].axis)
        rows.count, rows.longest = 0, 0
        for i in range(self.count):
            if call.inputs[i].size == 0 or not self.fits(call, i, rows):
                rows.batch = 0
                return set_shape(call.outputs[0], INT64, 1, &size)
        cdef int64_t total = checked_product(rows.batch, rows.length)
        size = checked_sum(size + rows.batch + 1, checked_product(total, 2))
        call.scratch_size = checked_sum(checked_product(rows.length, sizeof(float) + 3), total)
        return set_shape(call.outputs[0], INT64, 1, &size)

    cdef bint fits(self, const Call *call, int index, const LiveRows *rows) noexcept nogil:
        cdef const Operand *operand = &self.operands[index]
        cdef const Tensor *x = call.inputs[index]
        cdef int64_t batch = size_along(x, operand.batch_axis), length = size_along(x, operand.axis)
        cdef Masks masks
        if operand.role == NUMBERS:
            return x.dtype == INT64
        if operand.role >= NONZERO and x.dtype not in (FLOAT32, BOOL):
            return False
        if operand.role < MASK:
            return batch in (1, rows.batch) and length in (1, rows.length)
        if batch not in (1, rows.batch * operand.folded_heads):
            return False
        if x.rank == 0 or x.shape[x.rank - 1] != rows.length:
            return False
        if operand.role == FURTHER_MASK:
            return True
        return self.masks_at(call, index, rows, 0, &masks) and (
            masks.queries in (1, rows.length) or not operand.has_packed_queries
        )

    # False if they do not broadcast together.
    cdef bint masks_at(self, const Call *call, int index, const LiveRows *rows, int64_t sequence,
                       Masks *masks) noexcept nogil:
        cdef const Tensor *x
        cdef Mask *mask
        cdef int64_t sequences
        masks.count, masks.heads, masks.queries = 0, 1, 1
        while masks.count == 0 or (
            masks.count < MAX_MASKS and self.operands[index].role == FURTHER_MASK
        ):
            x, mask = call.inputs[index], &masks.masks[masks.count]
            mask.rule, mask.is_boolean = &self.operands[index], x.dtype == BOOL
            sequences = 1 if size_along(x, mask.rule.batch_axis) == 1 else rows.batch
            mask.queries = size_along(x, x.rank - 2)
            mask.heads = span(x, 0, x.rank - 2) // sequences
            mask.row_bytes = rows.length * item_size(x.dtype)
            mask.data = <const char *>x.data
            mask.data += sequence % sequences * mask.heads * mask.queries * mask.row_bytes
            if not (widen(&masks.heads, mask.heads) and widen(&masks.queries, mask.queries)):
                return False
            masks.count, index = masks.count + 1, index + 1
        return True

    cdef int run(self, Call *call) except -1 nogil:
        cdef LiveRows *rows = <LiveRows *>call.outputs[0].data
        rows[0] = (<LiveRows *>call.plan)[0]
        if rows.batch == 0:
            return 0
        cdef int64_t sequence, length = rows.length, total = rows.batch * length
        cdef Search search
        cdef bint has_padding = False
        cdef int i
        search.length, search.terms = length, <float *>call.scratch
        search.shown = <uint8_t *>(search.terms + length)
        search.seen, search.seen_by_all_masks = search.shown + length, search.shown + 2 * length
        cdef uint8_t *states = search.shown + 3 * length
        memset(states, DEAD, total)
        for i in range(self.count):
            if NONZERO <= self.operands[i].role <= NUMBERS:
                mark_read_rows(states, call.inputs[i], &self.operands[i], rows)
        for sequence in range(rows.batch):
            search.states = states + sequence * length
            starts_of(rows)[sequence] = rows.count
            self.search_sequence(call, rows, sequence, &search)
            has_padding |= list_live_rows(rows, &search)
        starts_of(rows)[rows.batch] = rows.count
        if rows.count == total and not has_padding:
            rows.count = 0
        return 0

    cdef void search_sequence(self, const Call *call, const LiveRows *rows, int64_t sequence,
                              Search *search) noexcept nogil:
        cdef Masks masks
        cdef int64_t row
        cdef int i
        memset(search.shown, not self.shows_padding, search.length)
        for i in range(self.count):
            if self.operands[i].role == MASK and self.shows_padding:
                self.masks_at(call, i, rows, sequence, &masks)
                mark_shown_keys(search, &masks)
        search.live = 0
        for row in range(search.length):
            if self.shows_padding and search.shown[row]:
                search.states[row] = PENDING
            search.live += search.states[row] != DEAD
        for i in range(self.count):
            if self.operands[i].role != MASK:
                continue
            self.masks_at(call, i, rows, sequence, &masks)
            if not self.operands[i].has_packed_queries:
                mark_keys(search, &masks, masks.queries, NULL)
            elif not search.live and not self.shows_padding and gives_nan(search, &masks):
                mark(search, 0)  # a weight of 0 does not cancel NaN
        if not search.live and not rows.count and sequence == rows.batch - 1:
            mark(search, 0)  # later steps are spared an empty tensor
        while search.live < search.length and take_pending(search):
            for i in range(self.count):
                if self.operands[i].role == MASK and self.operands[i].has_packed_queries:
                    self.masks_at(call, i, rows, sequence, &masks)
                    mark_keys(search, &masks, search.length, search.seen)


cdef inline int64_t size_along(const Tensor *tensor, int axis) noexcept nogil:
    return tensor.shape[axis] if 0 <= axis < tensor.rank else 1


cdef inline bint widen(int64_t *size, int64_t other) noexcept nogil:
    if size[0] == 1:
        size[0] = other
    return other == 1 or other == size[0]


cdef inline void mark(Search *search, int64_t row) noexcept nogil:
    if search.states[row] == DEAD:
        search.states[row] = PENDING
        search.live += 1


# Moves the pending rows to `search.seen`, as the queries of the next round.
cdef bint take_pending(Search *search) noexcept nogil:
    cdef int64_t row
    cdef bint has_some = False
    for row in range(search.length):
        search.seen[row] = search.states[row] == PENDING
        if search.seen[row]:
            search.states[row], has_some = DONE, True
    return has_some


# Returns whether any of them is padding.
cdef bint list_live_rows(LiveRows *rows, const Search *search) noexcept nogil:
    cdef int64_t position
    cdef bint has_padding = False
    for position in range(search.length):
        if search.states[position] != DEAD:
            positions_of(rows)[rows.count] = position
            padding_flags_of(rows)[rows.count] = not search.shown[position]
            has_padding |= not search.shown[position]
            rows.count += 1
    rows.longest = max(rows.longest, search.live)
    return has_padding


cdef void mark_read_rows(uint8_t *states, const Tensor *x, const Operand *operand,
                         const LiveRows *rows) noexcept nogil:
    cdef int64_t i, number, sequence, position
    if operand.role == NUMBERS:
        for i in range(x.size):
            number = (<const int64_t *>x.data)[i]
            if 0 <= number < rows.batch * rows.length:
                states[number] = PENDING
        return
    cdef int64_t batch = size_along(x, operand.batch_axis), length = size_along(x, operand.axis)
    cdef int64_t batch_stride = span(x, operand.batch_axis + 1, x.rank)
    cdef int64_t stride = span(x, operand.axis + 1, x.rank), run = min(batch_stride, stride)
    for i in range(x.size // run):
        if holds(x, i * run, run, operand.role == NONZERO):
            sequence, position = i * run // batch_stride % batch, i * run // stride % length
            for number in range(sequence, sequence + 1 if batch > 1 else rows.batch):
                memset(states + number * rows.length + position, PENDING,
                       1 if length > 1 else rows.length)


# Whether any of `count` elements is nonzero, or with `nonzero` false, is zero.
cdef bint holds(const Tensor *x, int64_t first, int64_t count, bint nonzero) noexcept nogil:
    cdef int64_t size = item_size(x.dtype)
    cdef const char *data = <const char *>x.data + first * size
    cdef int64_t i
    if memcmp(data, data + size, (count - 1) * size) == 0:  # they are all the same
        count = 1
    for i in range(count):
        if (data[i] != 0 if x.dtype == BOOL else (<const float *>data)[i] != 0) == nonzero:
            return True
    return False


cdef inline const char *row_of(const Mask *mask, int64_t head, int64_t query) noexcept nogil:
    return mask.data + (head % mask.heads * mask.queries + query % mask.queries) * mask.row_bytes


cdef inline bint same_rows(const Mask *mask, const char *a, const char *b) noexcept nogil:
    return a == b or memcmp(a, b, mask.row_bytes) == 0


# A key is padding if, in every attention, one of the masks hides it from all queries.
cdef void mark_shown_keys(Search *search, const Masks *masks) noexcept nogil:
    cdef int64_t key
    cdef int m
    memset(search.seen_by_all_masks, True, search.length)
    for m in range(masks.count):
        find_unmasked_keys(search.seen, &masks.masks[m], search.length)
        for key in range(search.length):
            search.seen_by_all_masks[key] &= search.seen[key]
    for key in range(search.length):
        search.shown[key] |= search.seen_by_all_masks[key]


cdef void find_unmasked_keys(uint8_t *seen, const Mask *mask, int64_t length) noexcept nogil:
    cdef int64_t key, index, count = 0, last = mask.heads * mask.queries - 1
    cdef const char *row
    cdef bint hides = not mask.is_boolean or mask.rule.fill < -HIDING_GAP
    memset(seen, not hides, length)
    for index in range(last if hides else -1, -1, -1):  # under a causal mask the last sees most
        row = mask.data + index * mask.row_bytes
        if index < last and same_rows(mask, row, row + mask.row_bytes):
            continue
        count = 0
        for key in range(length):
            if mask.is_boolean:
                seen[key] |= (row[key] != 0) == mask.rule.keeps
            else:
                seen[key] |= not (<const float *>row)[key] < -HIDING_GAP
            count += seen[key]
        if count == length:
            return


# What the masks do to one query's first `count` scores, in `search.terms`. Returns the largest.
cdef float sum_masks(Search *search, const Masks *masks, int64_t head, int64_t query,
                     int64_t count) noexcept nogil:
    cdef float *terms = search.terms
    cdef float peak = -INFINITY
    cdef const Mask *mask
    cdef const char *row
    cdef int64_t key
    cdef int m
    memset(terms, 0, count * sizeof(float))
    for m in range(masks.count):
        mask = &masks.masks[m]
        row = row_of(mask, head, query)
        for key in range(count):
            if not mask.is_boolean:
                terms[key] += (<const float *>row)[key]
            elif (row[key] != 0) != mask.rule.keeps:
                terms[key] = mask.rule.fill if mask.rule.replaces else terms[key] + mask.rule.fill
    for key in range(count):
        peak = max(peak, terms[key])
    return peak


cdef bint gives_nan(Search *search, const Masks *masks) noexcept nogil:
    return not masks.masks[0].rule.zeroes_hidden_rows and (
        sum_masks(search, masks, 0, 0, search.length) == -INFINITY
    )


cdef bint sees_the_same(const Masks *masks, int64_t head, int64_t a, int64_t b) noexcept nogil:
    cdef const Mask *mask
    cdef int m
    for m in range(masks.count):
        mask = &masks.masks[m]
        if not same_rows(mask, row_of(mask, head, a), row_of(mask, head, b)):
            return False
    return not masks.masks[0].rule.is_causal


# Marks the keys that weigh anything for the `chosen` queries, or for all if that is NULL.
cdef void mark_keys(Search *search, const Masks *masks, int64_t queries,
                    const uint8_t *chosen) noexcept nogil:
    cdef const Operand *attention = masks.masks[0].rule
    cdef int64_t head, query, key, previous, count
    cdef float peak
    for head in range(masks.heads):
        previous = -1
        for query in range(queries - 1, -1, -1):
            if search.live == search.length:
                return
            if chosen != NULL and not chosen[query]:
                continue
            if previous >= 0 and sees_the_same(masks, head, previous, query):
                continue
            previous, count = query, query + 1 if attention.is_causal else search.length
            peak = sum_masks(search, masks, head, query, count)
            if peak == -INFINITY and attention.zeroes_hidden_rows:
                continue
            for key in range(count):
                if not search.terms[key] < peak - HIDING_GAP:
                    mark(search, key)
