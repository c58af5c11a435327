# distutils: sources = kernels/native/micro/attention.c
"""Attention in one pass: the scores never leave the cache."""

from cpython.object cimport PyObject
from libc.math cimport INFINITY, sqrt
from libc.string cimport memcpy

from ortpy._kernels.runtime.core cimport (
    BOOL, DECLINED, FLOAT32, INT64, MAX_RANK, Call, Isa, Kernel, Tensor, active_isa, ceil_div,
    checked_product, checked_sum, element_count, expect_type, optional_input, parallel_for,
    parallel_ranges, round_up, set_shape,
)
from ortpy._kernels.attention.operands cimport (
    MAX_STAGES, Layout, Matrices, Stages, View, broadcast_into, dense_layout, matrix_offset,
    size_from_end, stack_matrices,
)

from ortpy._kernels import errors

cdef extern from "micro/attention.h" nogil:
    const AttentionOps *attention_for(Isa isa)

MASK_LIMIT = ATTENTION_MASKS
ZEROED_ROWS = {"none": ZERO_NO_ROWS, "hidden": ZERO_HIDDEN_ROWS, "nan": ZERO_NAN_ROWS}

# The operands, of which the last is the output.
cdef enum:
    QUERY, KEY, VALUE, FIRST_MASK
    OFFSETS = 6
    LENGTHS, SINKS, OUTPUT, OPERANDS

cdef enum:
    # With this many rows to a head, copying its keys and values together pays for itself: rows
    # that lie far apart fall into few cache sets.
    ROWS_WORTH_GATHERING = 128
    BLOCKS_WORTH_SHARING = 8  # a head with fewer stays with one thread, which gathers it once
    BYTES_LIKELY_IN_CACHE = 512 * 1024
    PRODUCTS_PER_NANOSECOND = 50
    COST_OF_A_PASS_IN_ROWS = 16

cdef int64_t FAR = (<int64_t>1) << 58  # beyond any position, yet safe to add up


cdef struct Plan:
    Matrices operands[OPERANDS]
    bint present[OPERANDS]
    MaskRule rules[3]
    int zeroed_rows
    float scale, softcap
    int64_t left, right
    int64_t queries, keys, visible_keys, depth, value_depth
    int64_t groups, group  # `group` matrices in a row share their keys and values
    int64_t blocks, unit  # a group's rows are cut into `blocks`, at multiples of `unit`
    int64_t units_each, longer_blocks  # the first blocks have one unit more
    bint few, gathers, fetches
    char *scratch
    int64_t worker_bytes


# The start of each worker's scratch space.
cdef struct Gathered:
    const float *keys
    const float *values


cdef const AttentionOps *ops = attention_for(active_isa())


cdef const AttentionOps *attention_ops() noexcept nogil:
    return ops


cdef class Attention(Kernel):
    """softmax(query @ key * scale, capped and masked) @ value, broadcasting as MatMul does.

    The inputs are query, key (transposed), value, three masks, offsets, lengths and sinks; any
    others hold sizes for the views. `views` has the steps of a View for each of the nine, then for
    the output. Row i sees the keys below its length that lie from `left` before to `right` after
    i + offset. With `short_masks`, keys beyond the end of a mask are hidden too. If `grouped`, the
    third axis from the end may hold fewer keys and values than queries, each shared by neighbours,
    and masks may not widen the scores.
    """
    cdef list owned
    cdef PyObject *views[OPERANDS]
    cdef MaskRule rules[3]
    cdef double scale
    cdef float softcap
    cdef int64_t left, right
    cdef int zeroed_rows
    cdef bint scales_by_depth, grouped, short_masks, has_views

    def __init__(self, views, mask_rules, double scale, bint scales_by_depth, float softcap,
                 int64_t left, int64_t right, bint grouped, bint short_masks, zeroed_rows):
        self.owned = [View(steps) for steps in views or [()] * OPERANDS]
        for i in range(OPERANDS):
            self.views[i] = <PyObject *>self.owned[i]
        for i in range(ATTENTION_MASKS):
            keeps, replaces, fill = mask_rules[i] if i < len(mask_rules) else (1, 0, -INFINITY)
            self.rules[i] = MaskRule(False, keeps, replaces, fill)
        self.scale, self.scales_by_depth, self.softcap = scale, scales_by_depth, softcap
        self.left = FAR if left < 0 else min(left, FAR)
        self.right = FAR if right < 0 else min(right, FAR)
        self.grouped, self.zeroed_rows = grouped, ZEROED_ROWS[zeroed_rows]
        self.short_masks = short_masks
        self.has_views, self.flushes_denormals = any(views), True

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef Layout layouts[OPERANDS]
        cdef Stages stages
        cdef int64_t shape[MAX_RANK]
        cdef const Tensor *tensor
        cdef int i, rank = 2
        stages.count = 0
        for i in range(OUTPUT):
            tensor = optional_input(call, i)
            plan.present[i] = tensor != NULL
            if tensor == NULL and i > VALUE:
                continue
            check_type(tensor, i)
            dense_layout(&layouts[i], tensor.rank, tensor.shape)
            if not (<View>self.views[i]).follow(call, &layouts[i], &stages):
                return DECLINED
            rank = max(rank, layouts[i].rank)
            if FIRST_MASK <= i < OFFSETS:
                plan.rules[i - FIRST_MASK] = self.rules[i - FIRST_MASK]
                plan.rules[i - FIRST_MASK].is_boolean = tensor.dtype == BOOL
        if not fit_together(plan, layouts, rank, shape, self.grouped, self.short_masks):
            return DECLINED if self.has_views else refuse(plan, layouts)

        element_count(shape, rank)
        dense_layout(&layouts[OUTPUT], rank, shape)
        if (<View>self.views[OUTPUT]).length == 0:
            set_shape(call.outputs[0], FLOAT32, rank, shape)
        elif stages.count < MAX_STAGES and follow_output(
            <View>self.views[OUTPUT], call, &layouts[OUTPUT], &stages
        ):
            i = stages.count - 1
            set_shape(call.outputs[0], FLOAT32, stages.ranks[i], stages.shapes[i])
        else:
            return DECLINED
        if call.outputs[0].size == 0:
            return 0
        plan.present[OUTPUT] = True
        for i in range(OPERANDS):
            tensor = call.outputs[0] if i == OUTPUT else optional_input(call, i)
            if tensor != NULL and not stack_matrices(&plan.operands[i], tensor, &layouts[i],
                                                     rank - 2, shape):
                return DECLINED

        plan.scale = self.scale / sqrt(max(plan.depth, 1)) if self.scales_by_depth else self.scale
        plan.softcap, plan.left, plan.right = self.softcap, self.left, self.right
        plan.zeroed_rows = self.zeroed_rows if plan.keys else ZERO_NAN_ROWS
        divide_work(plan, element_count(shape, rank - 2), call.threads)
        call.scratch_size = checked_product(plan.worker_bytes, call.threads)
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef int64_t tasks = plan.groups * plan.blocks
        cdef double rows = plan.group * plan.queries // plan.blocks + COST_OF_A_PASS_IN_ROWS
        cdef double products = rows * plan.keys * (plan.depth + plan.value_depth)
        cdef int worker
        plan.scratch, plan.operands[OUTPUT].data = call.scratch, <char *>call.outputs[0].data
        for worker in range(call.threads):
            (<Gathered *>(plan.scratch + worker * plan.worker_bytes))[0] = Gathered(NULL, NULL)
        if plan.blocks >= BLOCKS_WORTH_SHARING:
            parallel_for(call, tasks, attend, plan)
        else:
            parallel_ranges(call, tasks, products / PRODUCTS_PER_NANOSECOND, attend_each, plan)
        return 0


# The result before its view is a stage too.
cdef bint follow_output(View view, const Call *call, Layout *layout, Stages *stages) noexcept nogil:
    stages.ranks[stages.count] = layout.rank
    memcpy(stages.shapes[stages.count], layout.shape, layout.rank * sizeof(int64_t))
    stages.count += 1
    return view.follow_back(call, layout, stages)


cdef int check_type(const Tensor *tensor, int operand) except -1 nogil:
    if operand <= VALUE:
        return expect_type(tensor, FLOAT32, "each of query, key and value")
    if operand == OFFSETS or operand == LENGTHS:
        return expect_type(tensor, INT64, "a sequence length")
    if operand == SINKS or tensor.dtype != BOOL:
        return expect_type(tensor, FLOAT32, "what is added to the scores")
    return 0


cdef bint would_widen(const int64_t *shape, int rank, const Layout *layout) noexcept nogil:
    cdef int place
    for place in range(1, rank + 1):
        if shape[rank - place] == 1 and size_from_end(layout, place) > 1:
            return True
    return False


# Finds the output's shape, and the sizes of the matrices.
cdef bint fit_together(Plan *plan, const Layout *layouts, int rank, int64_t *shape,
                       bint grouped, bint short_masks) noexcept nogil:
    cdef int64_t heads = size_from_end(&layouts[QUERY], 3), shared, covered
    cdef int i
    if min(layouts[QUERY].rank, layouts[KEY].rank, layouts[VALUE].rank) < 2 + grouped:
        return False
    for i in range(rank - 2):
        shape[i] = 1
    shape[rank - 2] = size_from_end(&layouts[QUERY], 2)
    shape[rank - 1] = size_from_end(&layouts[KEY], 1)
    plan.visible_keys = FAR
    for i in range(OUTPUT):
        if not plan.present[i]:
            continue
        if grouped and i > VALUE and would_widen(shape, rank, &layouts[i]):
            return False
        if short_masks and FIRST_MASK <= i < OFFSETS and layouts[i].rank:
            covered = size_from_end(&layouts[i], 1)
            plan.visible_keys = min(plan.visible_keys, covered)
            if covered > shape[rank - 1] or not broadcast_into(shape, rank - 1, &layouts[i], 1):
                return False
        elif i > VALUE:
            if not broadcast_into(shape, rank, &layouts[i], 0):
                return False
        elif grouped and i != QUERY:
            shared = size_from_end(&layouts[i], 3)
            if shared == 0 or heads % shared or not broadcast_into(shape, rank - 3, &layouts[i], 3):
                return False
        elif not broadcast_into(shape, rank - 2, &layouts[i], 2):
            return False
    plan.queries, plan.keys = shape[rank - 2], shape[rank - 1]
    plan.visible_keys = min(plan.visible_keys, plan.keys)
    plan.depth = size_from_end(&layouts[QUERY], 1)
    plan.value_depth = shape[rank - 1] = size_from_end(&layouts[VALUE], 1)
    return (plan.depth == size_from_end(&layouts[KEY], 2)
            and plan.keys == size_from_end(&layouts[VALUE], 2))


cdef int refuse(const Plan *plan, const Layout *layouts) except -1 with gil:
    names = ["query", "transposed key", "value", *["mask"] * 3, "offsets", "lengths", "sinks"]
    shapes = [
        f"{names[i]} {[layouts[i].shape[axis] for axis in range(layouts[i].rank)]}"
        for i in range(OUTPUT) if plan.present[i]
    ]
    raise errors.InvalidArgument(f"the shapes do not fit together: {', '.join(shapes)}")


cdef int64_t repeats(const Matrices *matrices) noexcept nogil:
    cdef int last = matrices.count - 1
    return matrices.sizes[last] if last >= 0 and matrices.strides[last] == 0 else 1


cdef int divide_work(Plan *plan, int64_t matrices, int threads) except -1 nogil:
    cdef const Matrices *key = &plan.operands[KEY]
    cdef const Matrices *value = &plan.operands[VALUE]
    cdef int64_t other = repeats(value), rows, floats
    plan.group = repeats(key)
    while other:
        plan.group, other = other, plan.group % other
    plan.groups, rows = matrices // plan.group, plan.group * plan.queries
    plan.few = rows <= ops.few_rows and (
        plan.operands[QUERY].step == key.stride == value.step == plan.operands[OUTPUT].step == 1
    )
    plan.unit = 1 if plan.few else ops.lanes
    plan.blocks = max(ceil_div(rows, ops.tile_rows),
                      min(ceil_div(threads, plan.groups), ceil_div(rows, plan.unit)))
    plan.units_each = ceil_div(rows, plan.unit) // plan.blocks
    plan.longer_blocks = ceil_div(rows, plan.unit) % plan.blocks
    plan.gathers = rows >= ROWS_WORTH_GATHERING and key.stride == value.step == 1 and (
        key.step > plan.depth or value.stride > plan.value_depth
    )
    cdef double entries = <double>plan.groups * (rows + 2 * plan.keys) * plan.depth
    plan.fetches = not plan.few and entries * sizeof(float) > BYTES_LIKELY_IN_CACHE
    checked_product(plan.depth + plan.value_depth, ATTENTION_ROWS)
    floats = attention_scratch(plan.depth, plan.value_depth)
    if plan.gathers:
        floats = checked_sum(floats, checked_product(plan.keys, plan.depth + plan.value_depth))
    plan.worker_bytes = 64 + round_up(floats * sizeof(float), 64)
    return 0


cdef inline const float *floats_of(const Plan *plan, int operand, int64_t matrix) noexcept nogil:
    cdef const Matrices *matrices = &plan.operands[operand]
    return <const float *>matrices.data + matrix_offset(matrices, matrix)


cdef inline int64_t integer_of(const Plan *plan, int operand, int64_t matrix,
                               int64_t default) noexcept nogil:
    cdef const Matrices *matrices = &plan.operands[operand]
    if not plan.present[operand]:
        return default
    cdef int64_t value = (<const int64_t *>matrices.data)[matrix_offset(matrices, matrix)]
    return max(-FAR, min(value, FAR))


# Points every `plan.group`-th row of the block, from `row` on, at one matrix from `query` on.
cdef void point_rows(const Plan *plan, AttentionBlock *block, int64_t matrix, int64_t row,
                     int64_t query) noexcept nogil:
    cdef const float *queries = floats_of(plan, QUERY, matrix)
    cdef float *outputs = <float *>floats_of(plan, OUTPUT, matrix)
    cdef int64_t offset = integer_of(plan, OFFSETS, matrix, 0)
    cdef int64_t length = max(0, min(integer_of(plan, LENGTHS, matrix, FAR), plan.visible_keys))
    cdef float sink = floats_of(plan, SINKS, matrix)[0] if plan.present[SINKS] else -INFINITY
    cdef int64_t i, start, size, count = ceil_div(block.rows - row, plan.group)
    cdef Matrices *mask
    cdef int m
    block.mask_count = 0
    for m in range(ATTENTION_MASKS):
        if plan.present[FIRST_MASK + m]:
            mask = <Matrices *>&plan.operands[FIRST_MASK + m]
            size = 1 if plan.rules[m].is_boolean else sizeof(float)
            start = matrix_offset(mask, matrix)
            block.masks[block.mask_count].rule = plan.rules[m]
            block.masks[block.mask_count].step = mask.step
            for i in range(count):
                block.masks[block.mask_count].rows[row + i * plan.group] = (
                    mask.data + (start + (query + i) * mask.stride) * size
                )
            block.mask_count += 1
    for i in range(query, query + count):
        block.queries[row] = queries + i * plan.operands[QUERY].stride
        block.outputs[row] = outputs + i * plan.operands[OUTPUT].stride
        block.first[row] = max(0, i + offset - plan.left)
        block.end[row] = min(length, i + offset + plan.right + 1)
        block.sinks[row] = sink
        row += plan.group


cdef void gather_head(const Plan *plan, AttentionBlock *block, Gathered *held,
                      float *keys) noexcept nogil:
    cdef float *values = keys + plan.keys * plan.depth
    cdef int64_t i
    if held.keys != block.keys or held.values != block.values:
        held.keys, held.values = block.keys, block.values
        for i in range(plan.keys):
            memcpy(keys + i * plan.depth, block.keys + i * block.key_stride,
                   plan.depth * sizeof(float))
            memcpy(values + i * plan.value_depth, block.values + i * block.value_stride,
                   plan.value_depth * sizeof(float))
    block.keys, block.key_stride = keys, plan.depth
    block.values, block.value_stride = values, plan.value_depth


cdef inline int64_t first_row(const Plan *plan, int64_t index) noexcept nogil:
    cdef int64_t start = index * plan.units_each + min(index, plan.longer_blocks)
    return min(start * plan.unit, plan.group * plan.queries)


# The next task's queries, and this task's share of the next group's keys and values.
cdef void name_upcoming(const Plan *plan, AttentionBlock *block, int64_t group,
                        int64_t index) noexcept nogil:
    cdef int64_t matrix = min(group + 1, plan.groups - 1) * plan.group
    cdef int64_t share = ceil_div(plan.keys, plan.blocks), key = min(index * share, plan.keys)
    cdef int64_t count = min(share, plan.keys - key), stride = plan.operands[QUERY].stride
    cdef int64_t later = index - 1 if index else plan.blocks - 1, row = first_row(plan, later)
    cdef const float *queries = floats_of(plan, QUERY, group * plan.group if index else matrix)
    block.upcoming_count = 3
    block.upcoming[0] = Upcoming(floats_of(plan, KEY, matrix) + key * block.key_stride,
                                 block.key_stride, count, plan.depth)
    block.upcoming[1] = Upcoming(floats_of(plan, VALUE, matrix) + key * block.value_stride,
                                 block.value_stride, count, plan.value_depth)
    block.upcoming[2] = Upcoming(queries + row // plan.group * stride, stride,
                                 (first_row(plan, later + 1) - row) // plan.group, plan.depth)


# A group's rows go by position first, so that a block's rows see much the same keys. Later blocks
# come first: under a causal mask they are the longest.
cdef void attend(void *context, int64_t task, int worker) noexcept nogil:
    cdef const Plan *plan = <const Plan *>context
    cdef AttentionBlock block
    cdef char *space = plan.scratch + worker * plan.worker_bytes
    cdef float *scratch = <float *>(space + 64)
    cdef int64_t group = task // plan.blocks, index = plan.blocks - 1 - task % plan.blocks
    cdef int64_t matrix = group * plan.group, first = first_row(plan, index), row
    block.rows = first_row(plan, index + 1) - first
    block.scale, block.softcap, block.zeroed_rows = plan.scale, plan.softcap, plan.zeroed_rows
    block.depth, block.value_depth = plan.depth, plan.value_depth
    block.keys, block.values = floats_of(plan, KEY, matrix), floats_of(plan, VALUE, matrix)
    block.key_stride, block.key_step = plan.operands[KEY].step, plan.operands[KEY].stride
    block.value_stride, block.value_step = plan.operands[VALUE].stride, plan.operands[VALUE].step
    block.query_step, block.output_step = plan.operands[QUERY].step, plan.operands[OUTPUT].step
    for row in range(min(plan.group, block.rows)):
        point_rows(plan, &block, matrix + (first + row) % plan.group, row,
                   (first + row) // plan.group)
    block.upcoming_count = 0
    if plan.fetches:
        name_upcoming(plan, &block, group, index)
    if plan.gathers:
        gather_head(plan, &block, <Gathered *>space,
                    scratch + attention_scratch(plan.depth, plan.value_depth))
    if plan.few:
        ops.attend_few(&block, scratch)
    else:
        ops.attend_tile(&block, scratch)


cdef void attend_each(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef int64_t task
    for task in range(begin, end):
        attend(context, task, worker)
