# distutils: sources = kernels/native/forest.c
"""Ensembles of decision trees. native/forest.h describes the tables."""

from libc.math cimport log2
from libc.stdint cimport int32_t, int64_t, uint32_t

from ortpy._kernels.runtime.core cimport (
    FLOAT32, FLOAT64, Call, Kernel, Packed, Storage, Tensor, ceil_div, checked_product, describe,
    item_size, parallel_ranges, round_up, set_shape,
)

import numpy as np

from ortpy._kernels import errors


cdef extern from "forest.h" nogil:
    enum:
        WALKS, FOREST_AVERAGE, FOREST_MAX
    ctypedef struct Slot:
        uint32_t mask, threshold, column, next
    ctypedef struct Column:
        int64_t feature, first_value, value_count, first_membership
    ctypedef struct Tables "Forest":
        const Slot *slots
        const Column *columns
        const double *values
        const uint32_t *memberships
        const double *weights
        const int32_t *targets
        const double *base
        int64_t tree_count, column_count, target_count
        int aggregate
        bint takes_doubles, keys_on_demand
    void forest_score(const Tables *, const void *x, int64_t width, int64_t rows, uint32_t *keys,
                      double *scores)


cdef enum:
    BLOCK_BYTES = 65536  # the keys and scores of a block of rows, over which all the trees pass
    MAX_BLOCK_ROWS = 256
    NEW = 0
    ENTERED = 1
    FINISHED = 2

COLUMN_STRIDE = WALKS


cdef struct Scoring:
    const Tables *tables
    int64_t unit  # the rows in one item of work
    int64_t block_rows, score_bytes, block_bytes


cdef void score_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    cdef const Scoring *plan = <Scoring *>call.plan
    cdef const Tensor *x = call.inputs[0]
    cdef Tensor *y = call.outputs[0]
    cdef char *space = call.scratch + worker * plan.block_bytes
    cdef double *scores = <double *>space
    cdef int64_t i, rows, width = x.shape[x.rank - 1], targets = y.shape[1]
    begin, end = begin * plan.unit, min(end * plan.unit, y.shape[0])
    while begin < end:
        rows = min(plan.block_rows, end - begin)
        forest_score(plan.tables, <char *>x.data + begin * width * item_size(x.dtype), width, rows,
                     <uint32_t *>(space + plan.score_bytes), scores)
        for i in range(rows * targets):
            if y.dtype == FLOAT32:
                (<float *>y.data)[begin * targets + i] = <float>scores[i]
            else:
                (<double *>y.data)[begin * targets + i] = scores[i]
        begin += rows


cdef class Forest(Kernel):
    """Its input is float64 if `takes_doubles`, otherwise float32. `dtype` is the output's."""
    cdef Tables tables
    cdef tuple owners
    cdef int64_t feature_count
    cdef double steps  # about how many tests a row meets
    cdef int dtype

    def __init__(self, Packed slots, Packed columns, Packed values, Packed memberships,
                 Packed weights, Packed targets, Packed base, int64_t tree_count, int aggregate,
                 bint takes_doubles, int dtype):
        cdef Tables *t = &self.tables
        cdef int64_t i, slot_count = slots.storage.size // sizeof(Slot)
        self.owners = slots, columns, values, memberships, weights, targets, base
        t.slots, t.columns = <Slot *>slots.storage.data, <Column *>columns.storage.data
        t.values, t.base = <double *>values.storage.data, <double *>base.storage.data
        t.memberships = <uint32_t *>memberships.storage.data
        t.weights, t.targets = <double *>weights.storage.data, <int32_t *>targets.storage.data
        t.tree_count, t.column_count = tree_count, columns.storage.size // sizeof(Column)
        t.target_count = base.storage.size // sizeof(double)
        t.aggregate, t.takes_doubles, self.dtype = aggregate, takes_doubles, dtype
        if not FOREST_AVERAGE <= aggregate <= FOREST_MAX:
            raise errors.InvalidGraph(f"{aggregate} is not an aggregate function")
        if not (0 <= tree_count <= slot_count and t.column_count and dtype in (FLOAT32, FLOAT64)
                and self.has_valid_slots(slot_count, targets.storage.size // sizeof(int32_t))
                and weights.storage.size == 2 * targets.storage.size
                and self.has_valid_columns(values.storage.size // sizeof(double),
                                           memberships.storage.size // sizeof(uint32_t))):
            raise errors.InvalidGraph("the trees' tables refer to entries that they lack")
        for i in range(1, t.column_count):
            self.feature_count = max(self.feature_count, t.columns[i].feature + 1)
        self.steps = tree_count * log2(1 + slot_count / (tree_count + 1.0))
        t.keys_on_demand = t.column_count > 3 * self.steps

    cdef bint has_valid_slots(self, int64_t slot_count, int64_t vote_count) noexcept:
        cdef const Tables *t = &self.tables
        cdef const Slot *slot
        cdef int64_t i
        for i in range(slot_count):
            slot = t.slots + i
            if slot.column == 0:
                if slot.mask or slot.next != i or slot.threshold >= vote_count:
                    return False
            elif (slot.column % WALKS or slot.column // WALKS >= t.column_count
                  or slot.next >= slot_count - 1):
                return False
        for i in range(vote_count):
            if max(t.targets[i], ~t.targets[i]) >= t.target_count:
                return False
        return vote_count > 0 and t.targets[vote_count - 1] < 0

    cdef bint has_valid_columns(self, int64_t value_count, int64_t membership_count) noexcept:
        cdef const Column *column
        cdef int64_t i
        for i in range(self.tables.column_count):
            column = self.tables.columns + i
            if (column.feature < 0 or column.first_value < 0 or column.value_count < 0
                    or column.first_value > value_count - column.value_count):
                return False
            if column.first_membership > max(membership_count - column.value_count - 2, -1):
                return False
        return True

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef const Tables *t = &self.tables
        cdef Scoring *plan = <Scoring *>call.plan
        cdef int64_t shape[2]
        if not (x.dtype == (FLOAT64 if t.takes_doubles else FLOAT32) and 1 <= x.rank <= 2
                and x.shape[x.rank - 1] >= self.feature_count):
            with gil:
                raise errors.InvalidArgument(
                    f"the trees need rows of at least {self.feature_count} numbers, but the input "
                    f"is {describe(x)}"
                )
        shape[0], shape[1] = x.shape[0] if x.rank == 2 else 1, t.target_count
        cdef int64_t key_bytes = 0 if t.keys_on_demand else t.column_count * sizeof(uint32_t)
        cdef int64_t score_bytes = t.target_count * sizeof(double)
        cdef int64_t rows = round_up(BLOCK_BYTES // (key_bytes + score_bytes) + 1, WALKS)
        rows = 1 if score_bytes > BLOCK_BYTES else min(rows, <int64_t>MAX_BLOCK_ROWS, shape[0])
        plan.tables, plan.block_rows, plan.score_bytes = t, rows, round_up(rows * score_bytes, 64)
        plan.block_bytes = plan.score_bytes + round_up(rows * key_bytes, 64)
        plan.unit = WALKS if shape[0] >= WALKS * call.threads else 1
        call.scratch_size = checked_product(plan.block_bytes, call.threads)
        return set_shape(call.outputs[0], self.dtype, 2, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef int64_t unit = (<Scoring *>call.plan).unit
        cdef int64_t items = ceil_div(call.outputs[0].shape[0], unit)
        parallel_ranges(call, items, unit * self.steps, score_rows, call)
        return 0


def reachable_nodes(children, roots):
    """The inner nodes that the roots lead to, depth first. A negative number is a leaf."""
    cdef int64_t count = len(children), node, found = 0, top = len(roots)
    for name, numbers in (("children", children), ("roots", roots)):
        if numbers.max(initial=-1) >= count:
            raise errors.InvalidGraph(f"the trees' {name} refer to node {numbers.max()}, which "
                                      f"is not in the range 0 to {count - 1}")
    cdef Packed pairs = Packed(children.astype(np.int64).reshape(count, 2))
    cdef Packed states = Packed(np.zeros(count, np.int8))
    cdef Packed pending = Packed(np.append(roots[::-1], np.zeros(2 * count)).astype(np.int64))
    cdef Storage order = Storage(count * sizeof(int64_t))
    cdef const int64_t *child = <int64_t *>pairs.storage.data
    cdef int64_t *stack = <int64_t *>pending.storage.data
    cdef char *state = <char *>states.storage.data
    cdef int side
    while top:
        node = stack[top - 1]
        if node < 0 or state[node] != NEW:
            if node >= 0:
                state[node] = FINISHED
            top -= 1
            continue
        state[node], (<int64_t *>order.data)[found] = ENTERED, node
        found += 1
        for side in range(1, -1, -1):
            stack[top] = child[2 * node + side]
            if stack[top] >= 0 and state[stack[top]] == ENTERED:
                raise errors.InvalidGraph("the nodes of a tree form a cycle")
            top += 1
    return np.frombuffer(order, np.int64, found).copy()
