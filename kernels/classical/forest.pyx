"""Ensembles of decision trees.

Every ordered test is stored as `column <= threshold`, where a column is a feature or its negation.
That one form spells all four comparisons, with NaN going either way. A node's children are
neighbours and a leaf leads to itself, so many trees are walked side by side without a branch.
"""

from libc.math cimport NAN, fmax, fmin
from libc.stdint cimport INT32_MAX, int32_t, int64_t

cimport numpy as cnp

from ortpy._kernels.runtime.core cimport (
    Call, Kernel, Tensor, checked_product, describe, parallel_ranges, round_up, set_shape,
)
from ortpy._kernels.tensor.reals cimport is_real, load_real, store_real

import numpy as np

from ortpy._kernels import errors

cnp.import_array()

cdef enum:
    AVERAGE, SUM, MIN, MAX  # numbered as in TreeEnsemble
cdef enum:
    TREES_AT_ONCE = 16
    BLOCK_DOUBLES = 16384  # a block of rows stays in cache while all the trees pass over it
    MAX_BLOCK_ROWS = 128


# Column 0 always holds -1, and a leaf compares it with the leaf's number.
# A negative column marks a test of membership, and the threshold is then the set's number.
cdef struct Slot:
    double threshold
    int32_t column
    int32_t passed  # the next slot; after a failed test, the one behind it

SLOT = np.dtype([("threshold", "f8"), ("column", "i4"), ("passed", "i4")])


cdef struct Tables:
    const Slot *slots  # two for each node, then the roots
    const int64_t *features  # of each column: f, or ~f for the negation
    const int64_t *set_starts
    const double *members  # ascending within a set, and a NaN last if that belongs
    const int64_t *leaf_starts
    const int64_t *targets
    const double *weights
    const double *base
    int64_t first_root, tree_count, column_count, target_count, block_rows, block_doubles
    int aggregate
    bint has_sets


cdef inline bint is_member(const Tables *tables, int64_t number, double x) noexcept nogil:
    cdef int64_t low = tables.set_starts[number], high = tables.set_starts[number + 1], middle
    if x != x:
        return low < high and tables.members[high - 1] != tables.members[high - 1]
    while low < high:
        middle = (low + high) // 2
        if tables.members[middle] == x:
            return True
        if tables.members[middle] < x:
            low = middle + 1
        else:
            high = middle
    return False


cdef inline void walk(const Tables *tables, const double *row, int32_t *at, int trees,
                      bint has_sets) noexcept nogil:
    cdef const Slot *slots = tables.slots
    cdef const Slot *slot
    cdef int32_t tested = 1
    cdef int tree
    while tested:
        tested = 0
        for tree in range(trees):
            slot = slots + at[tree]
            tested |= slot.column
            if has_sets and slot.column < 0:
                at[tree] = slot.passed + (
                    not is_member(tables, <int64_t>slot.threshold, row[-slot.column]))
            else:
                at[tree] = slot.passed + (not row[slot.column] <= slot.threshold)


cdef void vote(const Tables *tables, int64_t first_tree, const double *row,
               double *scores) noexcept nogil:
    cdef int32_t at[TREES_AT_ONCE]
    cdef int tree, trees = <int>min(tables.tree_count - first_tree, <int64_t>TREES_AT_ONCE)
    cdef int64_t leaf, i
    cdef double *score
    for tree in range(trees):
        at[tree] = <int32_t>(tables.first_root + first_tree + tree)
    if tables.has_sets:
        walk(tables, row, at, trees, True)
    else:
        walk(tables, row, at, trees, False)
    for tree in range(trees):
        leaf = <int64_t>tables.slots[at[tree]].threshold
        for i in range(tables.leaf_starts[leaf], tables.leaf_starts[leaf + 1]):
            score = scores + tables.targets[i]
            if tables.aggregate <= SUM:
                score[0] += tables.weights[i]
            elif tables.aggregate == MIN:
                score[0] = fmin(score[0], tables.weights[i])
            else:
                score[0] = fmax(score[0], tables.weights[i])


cdef void score_block(const Call *call, int64_t first, int64_t rows, double *space) noexcept nogil:
    cdef const Tables *tables = <Tables *>call.plan
    cdef const Tensor *x = call.inputs[0]
    cdef Tensor *y = call.outputs[0]
    cdef int64_t columns = tables.column_count, targets = tables.target_count
    cdef int64_t row, i, feature, tree = 0, width = x.shape[x.rank - 1]
    cdef double *scores = space + rows * columns
    cdef double value
    for row in range(rows):
        space[row * columns] = -1
        for i in range(1, columns):
            feature = tables.features[i]
            value = load_real(x.data, x.dtype, (first + row) * width + max(feature, ~feature))
            space[row * columns + i] = -value if feature < 0 else value
    for i in range(rows * targets):
        scores[i] = 0 if tables.aggregate <= SUM else NAN
    while tree < tables.tree_count:
        for row in range(rows):
            vote(tables, tree, space + row * columns, scores + row * targets)
        tree += TREES_AT_ONCE
    for row in range(rows):
        for i in range(targets):
            value = scores[row * targets + i]
            if tables.aggregate == AVERAGE:
                value /= max(tables.tree_count, 1)
            elif tables.aggregate != SUM and value != value:
                value = 0
            store_real(y.data, y.dtype, (first + row) * targets + i, value + tables.base[i])


cdef void score_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    cdef const Tables *tables = <Tables *>call.plan
    while begin < end:
        score_block(call, begin, min(tables.block_rows, end - begin),
                    <double *>call.scratch + worker * tables.block_doubles)
        begin += tables.block_rows


cdef int expect_within(str name, cnp.ndarray values, int64_t low, int64_t high) except -1:
    outside = (values < low) | (values >= high)
    if outside.any():
        raise errors.InvalidGraph(f"the trees refer to {name} {values[outside][0]}, which is not "
                                  f"in the range {low} to {high - 1}")
    return 0


cdef int expect_no_cycle(cnp.ndarray edges, int64_t node_count) except -1:
    """Removes nodes without a parent until none is left."""
    cdef cnp.ndarray counts = np.bincount(edges[edges >= 0], minlength=node_count).astype(np.int64)
    cdef cnp.ndarray queue = np.argsort(counts != 0).astype(np.int64)
    cdef const int64_t *children = <int64_t *>edges.data
    cdef int64_t *parents = <int64_t *>counts.data
    cdef int64_t *ready = <int64_t *>queue.data
    cdef int64_t edge, done = 0, found = np.count_nonzero(counts == 0)
    while done < found:
        for edge in range(2 * ready[done], 2 * ready[done] + 2):
            if children[edge] >= 0:
                parents[children[edge]] -= 1
                if parents[children[edge]] == 0:
                    ready[found] = children[edge]
                    found += 1
        done += 1
    if done < node_count:
        raise errors.InvalidGraph("the nodes of a tree form a cycle")
    return 0


cdef class Forest(Kernel):
    """Takes the tables that `ortpy.ops.rare.trees` describes, and checks every index in them."""
    cdef Tables tables
    cdef list arrays  # own the tables' memory
    cdef int64_t feature_count
    cdef int dtype

    def __init__(self, tests, leaves, roots, base, int aggregate, int dtype):
        cdef Tables *tables = &self.tables
        self.arrays, self.dtype = [], dtype
        cdef int64_t nodes = len(tests.features)
        edges = np.concatenate([tests.children.reshape(2 * nodes), roots]).astype(np.int64)
        if not AVERAGE <= aggregate <= MAX:
            raise errors.InvalidGraph(f"{aggregate} is not an aggregate function")
        if len(edges) >= INT32_MAX:
            raise errors.InvalidGraph(f"{nodes} tree nodes are too many")
        expect_within("node", edges[edges >= 0], 0, nodes)
        expect_within("leaf", ~edges[edges < 0], 0, leaves.total)
        expect_within("leaf", leaves.numbers, 0, leaves.total)
        expect_within("target", leaves.targets, 0, len(base))
        expect_within("feature", tests.features, 0, INT32_MAX)
        expect_no_cycle(edges[:2 * nodes], nodes)
        self.store_tests(tests, edges)
        self.store_leaves(leaves, aggregate <= SUM)
        tables.base, tables.target_count = <double *>self.keep(base, np.float64), len(base)
        tables.first_root, tables.tree_count, tables.aggregate = 2 * nodes, len(roots), aggregate
        cdef int64_t row_doubles = tables.column_count + tables.target_count
        tables.block_rows = min(BLOCK_DOUBLES // row_doubles + 1, <int64_t>MAX_BLOCK_ROWS)
        tables.block_doubles = round_up(tables.block_rows * row_doubles, 16)

    cdef void *keep(self, values, dtype) except NULL:
        cdef cnp.ndarray array = np.array(values, dtype)
        self.arrays.append(array)
        return array.data

    cdef int store_tests(self, tests, edges) except -1:
        signed_features = np.where(tests.negated, ~tests.features, tests.features)
        features, columns = np.unique(signed_features, return_inverse=True)
        columns, thresholds = columns + 1, tests.thresholds.astype(np.float64)
        with_sets = np.array(list(tests.sets), np.int64)
        columns[with_sets], thresholds[with_sets] = -columns[with_sets], np.arange(len(with_sets))
        slots = np.zeros(len(edges), SLOT)
        slots["threshold"], slots["passed"] = ~edges, np.arange(len(edges))
        inner = np.flatnonzero(edges >= 0)
        slots["threshold"][inner] = thresholds[edges[inner]]
        slots["column"][inner] = columns[edges[inner]]
        slots["passed"][inner] = 2 * edges[inner]
        sets = [[], *[np.sort(members) for members in tests.sets.values()]]
        self.tables.slots = <Slot *>self.keep(slots, SLOT)
        self.tables.features = <int64_t *>self.keep(np.append(0, features), np.int64)
        self.tables.members = <double *>self.keep(np.concatenate(sets), np.float64)
        self.tables.set_starts = <int64_t *>self.keep(np.cumsum(list(map(len, sets))), np.int64)
        self.tables.column_count, self.tables.has_sets = len(features) + 1, len(with_sets) > 0
        self.feature_count = tests.features.max(initial=-1) + 1
        return 0

    cdef int store_leaves(self, leaves, bint drops_zeros) except -1:
        kept = np.flatnonzero((leaves.weights != 0) | (not drops_zeros))
        kept = kept[np.argsort(leaves.numbers[kept], kind="stable")]
        starts = np.searchsorted(leaves.numbers[kept], np.arange(leaves.total + 1))
        self.tables.leaf_starts = <int64_t *>self.keep(starts, np.int64)
        self.tables.targets = <int64_t *>self.keep(leaves.targets[kept], np.int64)
        self.tables.weights = <double *>self.keep(leaves.weights[kept], np.float64)
        return 0

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t shape[2]
        if not (is_real(x.dtype) and 1 <= x.rank <= 2
                and x.shape[x.rank - 1] >= self.feature_count):
            with gil:
                raise errors.InvalidArgument(
                    f"the trees need rows of at least {self.feature_count} numbers, but the input "
                    f"is {describe(x)}"
                )
        (<Tables *>call.plan)[0] = self.tables
        shape[0], shape[1] = x.shape[0] if x.rank == 2 else 1, self.tables.target_count
        call.scratch_size = checked_product(self.tables.block_doubles,
                                            call.threads * sizeof(double))
        return set_shape(call.outputs[0], self.dtype, 2, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef double cost = 6 * self.tables.tree_count + self.tables.column_count
        parallel_ranges(call, call.outputs[0].shape[0], cost, score_rows, call)
        return 0
