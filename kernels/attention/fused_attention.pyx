# distutils: sources = kernels/native/micro/attention.c kernels/native/micro/attention_int16.c
"""Attention in one pass: the scores never leave the cache."""

from cpython.object cimport PyObject
from libc.math cimport INFINITY, NAN, expf, sqrt
from libc.string cimport memcpy

from ortpy._kernels.runtime.core cimport (
    BFLOAT16, BOOL, DECLINED, FLOAT16, FLOAT32, INT8, INT64, MAX_RANK, Call, Isa, Kernel, Tensor,
    active_isa, ceil_div, checked_product, checked_sum, element_count,
    expect_type, item_size, optional_input, parallel_for, parallel_ranges, round_up, set_shape,
)
from ortpy._kernels.attention.balanced cimport balanced_bytes, balanced_products
from ortpy._kernels.attention.operands cimport (
    MAX_STAGES, Layout, Matrices, Stages, View, broadcast_into, dense_layout, matrix_offset,
    size_from_end, stack_matrices,
)
from ortpy._kernels.attention.packing cimport (
    LiveRows, close_up_mask, live_rows, positions_of, pretend_padded, starts_of,
)

from ortpy._kernels import errors

cdef extern from "micro/attention.h" nogil:
    const AttentionOps *attention_for(Isa isa)

cdef extern from "micro/attention_int16.h" nogil:
    enum:
        ATTENTION_KEYS, INT16_MAX_DEPTH

    int64_t int16_tile_bytes(int64_t depth)
    int64_t int16_run_bytes(int64_t depth, int64_t value_depth)
    const TileProducts *attention_int16_for(Isa isa)

MASK_LIMIT = ATTENTION_MASKS
ZEROED_ROWS = {"none": ZERO_NO_ROWS, "hidden": ZERO_HIDDEN_ROWS, "nan": ZERO_NAN_ROWS}

# The operands, of which the last is the output.
cdef enum:
    QUERY, KEY, VALUE, FIRST_MASK
    OFFSETS = 6
    LENGTHS, SINKS, ROWS, OUTPUT, OPERANDS

cdef enum:
    # With this many rows to a head, copying its keys and values together pays for itself: rows
    # that lie far apart fall into few cache sets.
    ROWS_WORTH_GATHERING = 128
    VECTORS_WORTH_ROUNDING = 4  # of rows, to pay for rounding a head's keys and values to int16
    # Winograd's inner product must first scale a head's keys and values, and start each tile.
    ROWS_WORTH_BALANCING = 192
    LEAST_BALANCED_DEPTH = 48
    MOST_BALANCED_DEPTH = 4096
    BLOCKS_WORTH_SHARING = 8  # a head with fewer stays with one thread, which gathers it once
    BYTES_LIKELY_IN_CACHE = 512 * 1024
    PRODUCTS_PER_NANOSECOND = 50
    COST_OF_A_PASS_IN_ROWS = 16
    # A head with few rows is cut along its keys, so that threads can share it. The cuts do not
    # depend on the thread count, so neither does the answer.
    KEYS_IN_A_PART = 512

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
    int64_t parts  # into which the keys are cut; if several, each group is one block
    bint few, gathers, fetches, in_int16, balanced
    int64_t staged_at  # in a worker's scratch space
    int key_type, value_type
    char *scratch
    int64_t worker_bytes
    char *partial  # for each part of each group: a RowSoftmax for each row, then the rows' outputs
    int64_t part_bytes
    const LiveRows *rows  # NULL unless the batch is packed
    bint packed_queries
    int64_t sequence_matrices  # how many belong to one sequence of a packed batch, or 0
    const int64_t *positions  # of a packed sequence's rows, if there are gaps between them
    int64_t masks_at  # where a worker then keeps a block's masks without those gaps


# The start of each worker's scratch space.
cdef struct Gathered:
    const void *keys
    const void *values


cdef const AttentionOps *ops = attention_for(active_isa())
cdef const TileProducts *int16_ops = attention_int16_for(active_isa())
cdef const TileProducts *balanced_ops = <const TileProducts *>balanced_products()


cdef const AttentionOps *attention_ops() noexcept nogil:
    return ops


cdef class Attention(Kernel):
    """softmax(query @ key * scale, capped and masked) @ value, broadcasting as MatMul does.

    The inputs are query, key (transposed), value, three masks, offsets, lengths, sinks and rows.
    Others hold sizes for the views. `views` has the steps of a View for each of the ten, then for
    the output. Row i sees the keys below its length that lie from `left` before to `right` after
    i + offset. With `short_masks`, keys beyond the end of a mask are hidden too. If `grouped`, the
    third axis from the end may hold fewer keys and values than queries, each shared by neighbours,
    and masks may not widen the scores. Keys and values may be float16, bfloat16 or int8 too.
    With `in_int16`, heads of many rows multiply in 16-bit integers. With `balanced`, large heads
    without a mask multiply by Winograd's inner product.

    If `rows` describes a packed batch, the keys and values are packed, and with `packed_queries`
    so are the queries and the output. The masks keep the shapes of the padded batch.
    """
    cdef list owned
    cdef PyObject *views[OPERANDS]
    cdef MaskRule rules[3]
    cdef double scale
    cdef float softcap
    cdef int64_t left, right
    cdef int zeroed_rows
    cdef bint scales_by_depth, grouped, short_masks, has_views, in_int16, packed_queries, balanced

    def __init__(self, views, mask_rules, double scale, bint scales_by_depth, float softcap,
                 int64_t left, int64_t right, bint grouped, bint short_masks, zeroed_rows,
                 bint in_int16=False, bint packed_queries=False, bint balanced=False):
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
        self.short_masks, self.in_int16 = short_masks, in_int16
        self.packed_queries, self.balanced = packed_queries, balanced
        self.has_views, self.flushes_denormals = any(views), True

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef Layout layouts[OPERANDS]
        cdef Stages stages
        cdef int64_t shape[MAX_RANK]
        cdef int64_t own_shape[MAX_RANK]
        cdef const Tensor *tensor
        cdef int i, rank = 2
        stages.count = 0
        plan.rows, plan.present[ROWS] = live_rows(optional_input(call, ROWS)), False
        plan.packed_queries = plan.rows != NULL and self.packed_queries
        for i in range(ROWS):
            tensor = optional_input(call, i)
            plan.present[i] = tensor != NULL
            if tensor == NULL and i > VALUE:
                continue
            check_type(tensor, i)
            dense_layout(&layouts[i], tensor.rank, tensor.shape)
            if not (<View>self.views[i]).follow(call, &layouts[i], &stages):
                return DECLINED
            if plan.rows != NULL and (i == KEY or i == VALUE or i == QUERY and plan.packed_queries):
                pretend_padded(&layouts[i], plan.rows, 1 if i == KEY else 2)
            rank = max(rank, layouts[i].rank)
            if FIRST_MASK <= i < OFFSETS:
                plan.rules[i - FIRST_MASK] = self.rules[i - FIRST_MASK]
                plan.rules[i - FIRST_MASK].is_boolean = tensor.dtype == BOOL
        if not fit_together(plan, layouts, rank, shape, self.grouped, self.short_masks):
            return DECLINED if self.has_views else refuse(plan, layouts)

        element_count(shape, rank)
        memcpy(own_shape, shape, rank * sizeof(int64_t))
        if plan.packed_queries:
            own_shape[0], own_shape[rank - 2] = shape[0] // plan.rows.batch, plan.rows.count
        dense_layout(&layouts[OUTPUT], rank, own_shape)
        if (<View>self.views[OUTPUT]).length == 0:
            set_shape(call.outputs[0], FLOAT32, rank, own_shape)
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
        if plan.packed_queries:
            pretend_padded(&layouts[OUTPUT], plan.rows, 2)
        for i in range(OPERANDS):
            tensor = call.outputs[0] if i == OUTPUT else optional_input(call, i)
            if plan.present[i] and not stack_matrices(&plan.operands[i], tensor, &layouts[i],
                                                      rank - 2, shape):
                return DECLINED

        plan.scale = self.scale / sqrt(max(plan.depth, 1)) if self.scales_by_depth else self.scale
        plan.softcap, plan.left, plan.right = self.softcap, self.left, self.right
        plan.zeroed_rows = self.zeroed_rows if plan.keys else ZERO_NAN_ROWS
        plan.key_type, plan.value_type = call.inputs[KEY].dtype, call.inputs[VALUE].dtype
        plan.in_int16, plan.balanced = self.in_int16, self.balanced
        plan.sequence_matrices, plan.positions = 0, NULL
        if plan.rows != NULL:
            return prepare_sequences(call, plan, element_count(shape, rank - 2))
        divide_work(plan, element_count(shape, rank - 2), call.threads)
        call.scratch_size = checked_sum(
            checked_product(plan.worker_bytes, call.threads),
            checked_product(plan.part_bytes, checked_product(plan.groups, plan.parts)),
        )
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        plan.scratch, plan.operands[OUTPUT].data = call.scratch, <char *>call.outputs[0].data
        if plan.rows != NULL:
            run_sequences(call, plan)
            return 0
        cdef int64_t tasks = plan.groups * plan.blocks
        cdef double rows = plan.group * plan.queries // plan.blocks + COST_OF_A_PASS_IN_ROWS
        cdef double products = rows * plan.keys * (plan.depth + plan.value_depth)
        cdef int worker
        for worker in range(call.threads):
            (<Gathered *>(plan.scratch + worker * plan.worker_bytes))[0] = Gathered(NULL, NULL)
        if plan.parts > 1:
            plan.partial = plan.scratch + call.threads * plan.worker_bytes
            parallel_for(call, plan.groups * plan.parts, attend, plan)
            parallel_ranges(call, plan.groups, 0.1 * plan.parts * plan.part_bytes, join_parts, plan)
        elif plan.blocks >= BLOCKS_WORTH_SHARING:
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


cdef int stored_format(int dtype) noexcept nogil:
    if dtype == FLOAT16:
        return STORED_FLOAT16
    if dtype == BFLOAT16:
        return STORED_BFLOAT16
    return STORED_INT8 if dtype == INT8 else STORED_FLOAT32


cdef int check_type(const Tensor *tensor, int operand) except -1 nogil:
    if KEY <= operand <= VALUE and tensor != NULL and stored_format(tensor.dtype) != STORED_FLOAT32:
        return 0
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


cdef int64_t common_divisor(int64_t a, int64_t b) noexcept nogil:
    while b:
        a, b = b, a % b
    return a


cdef int64_t longest_length(const Plan *plan) noexcept nogil:
    cdef int64_t group, longest = 0
    for group in range(plan.groups):
        longest = max(longest, integer_of(plan, LENGTHS, group * plan.group, FAR))
    return min(longest, plan.visible_keys)


cdef bint suits_balancing(const Plan *plan, int64_t rows) noexcept nogil:
    cdef int i
    for i in range(FIRST_MASK, ROWS):
        if plan.present[i]:
            return False
    return (
        plan.left == plan.right == FAR and plan.key_type == plan.value_type == FLOAT32
        and plan.operands[KEY].stride == plan.operands[VALUE].step == 1
        and min(rows, plan.keys) >= ROWS_WORTH_BALANCING
        and LEAST_BALANCED_DEPTH <= min(plan.depth, plan.value_depth)
        and max(plan.depth, plan.value_depth) <= MOST_BALANCED_DEPTH
    )


cdef int divide_work(Plan *plan, int64_t matrices, int threads) except -1 nogil:
    cdef const Matrices *key = &plan.operands[KEY]
    cdef const Matrices *value = &plan.operands[VALUE]
    cdef int64_t rows, floats
    plan.group = common_divisor(common_divisor(repeats(key), repeats(value)),
                                plan.sequence_matrices)
    plan.groups, rows = matrices // plan.group, plan.group * plan.queries
    plan.few = rows <= ops.few_rows and (
        plan.operands[QUERY].step == key.stride == value.step == plan.operands[OUTPUT].step == 1
    )
    plan.unit = 1 if plan.few else ops.lanes
    plan.blocks = max(ceil_div(rows, ops.tile_rows),
                      min(ceil_div(threads, plan.groups), ceil_div(rows, plan.unit)))
    plan.parts, plan.part_bytes = 1, 0
    if rows <= ops.tile_rows and plan.visible_keys > KEYS_IN_A_PART:
        plan.parts = max(1, ceil_div(longest_length(plan), KEYS_IN_A_PART))
    if plan.parts > 1:
        plan.blocks = 1
        plan.part_bytes = round_up(checked_product(rows * sizeof(float), 2 + plan.value_depth), 64)
    plan.units_each = ceil_div(rows, plan.unit) // plan.blocks
    plan.longer_blocks = ceil_div(rows, plan.unit) % plan.blocks
    plan.gathers = rows >= ROWS_WORTH_GATHERING and key.stride == value.step == 1 and (
        key.step > plan.depth or value.stride > plan.value_depth
    )
    cdef double entries = <double>plan.groups * (rows + 2 * plan.keys) * plan.depth
    plan.fetches = not plan.few and entries * sizeof(float) > BYTES_LIKELY_IN_CACHE
    if plan.key_type != FLOAT32 or plan.value_type != FLOAT32 or plan.parts > 1:
        plan.gathers = plan.fetches = False
    if (rows < VECTORS_WORTH_ROUNDING * ops.lanes or plan.parts > 1
            or not 0 < plan.depth <= INT16_MAX_DEPTH or plan.value_depth > INT16_MAX_DEPTH):
        plan.in_int16 = False
    plan.balanced = plan.balanced and not plan.in_int16 and suits_balancing(plan, rows)
    plan.gathers = plan.gathers and not plan.in_int16 and not plan.balanced
    checked_product(plan.depth + plan.value_depth, 2 * ATTENTION_ROWS)
    floats = attention_scratch(plan.depth, plan.value_depth)
    if plan.gathers:
        floats = checked_sum(floats, checked_product(plan.keys, plan.depth + plan.value_depth))
    plan.worker_bytes = plan.staged_at = 64 + round_up(floats * sizeof(float), 64)
    if plan.balanced:
        checked_product(plan.keys, 16 * MOST_BALANCED_DEPTH)
        plan.worker_bytes += balanced_bytes(plan.keys, plan.depth, plan.value_depth)
    if plan.in_int16:
        plan.worker_bytes = checked_sum(
            plan.staged_at + int16_tile_bytes(plan.depth),
            checked_product(ceil_div(plan.visible_keys, ATTENTION_KEYS),
                            int16_run_bytes(plan.depth, plan.value_depth)),
        )
    return 0


cdef inline const float *floats_of(const Plan *plan, int operand, int64_t matrix) noexcept nogil:
    cdef const Matrices *matrices = &plan.operands[operand]
    return <const float *>matrices.data + matrix_offset(matrices, matrix)


cdef inline const void *stored_of(const Plan *plan, int operand, int dtype,
                                  int64_t matrix) noexcept nogil:
    cdef const Matrices *matrices = &plan.operands[operand]
    return matrices.data + matrix_offset(matrices, matrix) * item_size(dtype)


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
            memcpy(keys + i * plan.depth, <const float *>block.keys + i * block.key_stride,
                   plan.depth * sizeof(float))
            memcpy(values + i * plan.value_depth,
                   <const float *>block.values + i * block.value_stride,
                   plan.value_depth * sizeof(float))
    block.keys, block.key_stride = keys, plan.depth
    block.values, block.value_stride = values, plan.value_depth


cdef void use_other_products(const Plan *plan, AttentionBlock *block, char *space) noexcept nogil:
    cdef Gathered *held = <Gathered *>space
    cdef const TileProducts *products = int16_ops if plan.in_int16 else balanced_ops
    block.products, block.staged = products, space + plan.staged_at
    if held.keys != block.keys or held.values != block.values:
        held.keys, held.values = block.keys, block.values
        products.start_head(block, plan.visible_keys)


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


cdef void restrict_to_part(const Plan *plan, AttentionBlock *block, int64_t task) noexcept nogil:
    cdef int64_t part = task % plan.parts, row
    block.softmax = <RowSoftmax *>(plan.partial + task * plan.part_bytes)
    block.zeroed_rows, block.output_step = ZERO_HIDDEN_ROWS, 1
    for row in range(block.rows):
        block.outputs[row] = <float *>(block.softmax + block.rows) + row * plan.value_depth
        if part > 0:
            block.first[row] = max(block.first[row], part * KEYS_IN_A_PART)
            block.sinks[row] = -INFINITY
        if part < plan.parts - 1:
            block.end[row] = min(block.end[row], (part + 1) * KEYS_IN_A_PART)


# A row's output is the mean of its parts' outputs, weighted by their shares of its softmax.
cdef void join_row(const Plan *plan, int64_t group, int64_t row) noexcept nogil:
    cdef const char *parts = plan.partial + group * plan.parts * plan.part_bytes
    cdef int64_t part, d, step = plan.operands[OUTPUT].step, rows = plan.group * plan.queries
    cdef float *output = <float *>floats_of(plan, OUTPUT, group * plan.group + row % plan.group)
    cdef float peak = -INFINITY, total = 0, share
    cdef const RowSoftmax *softmax
    cdef const float *partial
    output += row // plan.group * plan.operands[OUTPUT].stride
    for part in range(plan.parts):
        peak = max(peak, (<const RowSoftmax *>(parts + part * plan.part_bytes))[row].peak)
    for part in range(plan.parts):
        softmax = <const RowSoftmax *>(parts + part * plan.part_bytes)
        total += softmax[row].total * expf(softmax[row].peak - peak)
    cdef bint is_zeroed = plan.zeroed_rows == ZERO_NAN_ROWS or (
        total == 0 and plan.zeroed_rows == ZERO_HIDDEN_ROWS
    )
    for d in range(plan.value_depth):
        output[d * step] = 0 if total > 0 or is_zeroed else NAN
    for part in range(plan.parts if total > 0 else 0):
        softmax = <const RowSoftmax *>(parts + part * plan.part_bytes)
        share = softmax[row].total * expf(softmax[row].peak - peak) / total
        partial = <const float *>(softmax + rows) + row * plan.value_depth
        for d in range(plan.value_depth):
            output[d * step] += share * partial[d]


cdef void join_parts(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Plan *plan = <const Plan *>context
    cdef int64_t group, row
    for group in range(begin, end):
        for row in range(plan.group * plan.queries):
            join_row(plan, group, row)


# A group's rows go by position first, so that a block's rows see much the same keys. Later blocks
# come first: under a causal mask they are the longest.
cdef void attend(void *context, int64_t task, int worker) noexcept nogil:
    cdef const Plan *plan = <const Plan *>context
    cdef AttentionBlock block
    cdef char *space = plan.scratch + worker * plan.worker_bytes
    cdef float *scratch = <float *>(space + 64)
    cdef int64_t group = task // (plan.blocks * plan.parts)
    cdef int64_t index = plan.blocks - 1 - task % plan.blocks
    cdef int64_t matrix = group * plan.group, first = first_row(plan, index), row
    block.rows = first_row(plan, index + 1) - first
    block.scale, block.softcap, block.zeroed_rows = plan.scale, plan.softcap, plan.zeroed_rows
    block.depth, block.value_depth = plan.depth, plan.value_depth
    block.keys = stored_of(plan, KEY, plan.key_type, matrix)
    block.values = stored_of(plan, VALUE, plan.value_type, matrix)
    block.key_format = stored_format(plan.key_type)
    block.value_format = stored_format(plan.value_type)
    block.key_stride, block.key_step = plan.operands[KEY].step, plan.operands[KEY].stride
    block.value_stride, block.value_step = plan.operands[VALUE].stride, plan.operands[VALUE].step
    block.query_step, block.output_step = plan.operands[QUERY].step, plan.operands[OUTPUT].step
    for row in range(min(plan.group, block.rows)):
        point_rows(plan, &block, matrix + (first + row) % plan.group, row,
                   (first + row) // plan.group)
    if plan.positions != NULL:
        close_up_masks(plan, &block, first, space + plan.masks_at)
    block.upcoming_count, block.softmax, block.products = 0, NULL, NULL
    if plan.in_int16 or plan.balanced:
        use_other_products(plan, &block, space)
    if plan.parts > 1:
        restrict_to_part(plan, &block, task)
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


# A packed batch. Each of its sequences gets a plan of its own, which one thread carries out.

cdef int plan_sequence(Plan *own, const Plan *plan, int64_t sequence) except -1 nogil:
    cdef int64_t start = starts_of(plan.rows)[sequence], first = 0, size
    cdef int64_t count = starts_of(plan.rows)[sequence + 1] - start
    cdef const int64_t *positions = positions_of(plan.rows) + start
    cdef Matrices *operands = own.operands
    cdef int i
    own[0] = plan[0]
    own.keys = own.visible_keys = count
    operands[KEY].data += start * operands[KEY].step * item_size(plan.key_type)
    operands[VALUE].data += start * operands[VALUE].stride * item_size(plan.value_type)
    if plan.packed_queries:
        own.queries = count
        operands[QUERY].data += start * operands[QUERY].stride * sizeof(float)
        operands[OUTPUT].data += start * operands[OUTPUT].stride * sizeof(float)
    if count and positions[count - 1] - positions[0] >= count:
        own.positions = positions
    elif count:
        first = positions[0]
    for i in range(FIRST_MASK, OFFSETS):
        if plan.present[i]:
            size = 1 if plan.rules[i - FIRST_MASK].is_boolean else sizeof(float)
            operands[i].data += first * size * (
                operands[i].step + operands[i].stride * plan.packed_queries
            )
    if own.queries == 0:
        own.blocks = own.parts = own.part_bytes = own.worker_bytes = 0
        return 0
    divide_work(own, plan.sequence_matrices * plan.rows.batch, 1)
    own.masks_at = own.worker_bytes
    if own.positions != NULL:
        own.worker_bytes += ATTENTION_MASKS * ATTENTION_ROWS * count * sizeof(float)
    return 0


cdef int prepare_sequences(Call *call, Plan *plan, int64_t matrices) except -1 nogil:
    cdef Plan own
    cdef int64_t sequence, most = 0
    plan.sequence_matrices = matrices // plan.rows.batch
    for sequence in range(plan.rows.batch):
        plan_sequence(&own, plan, sequence)
        most = max(most, checked_sum(own.worker_bytes, own.parts * own.part_bytes))
        if own.queries:
            plan.group, plan.groups = own.group, own.groups
    plan.worker_bytes = round_up(most, 64)
    call.scratch_size = checked_product(plan.worker_bytes, call.threads)
    return 0


cdef void run_sequences(const Call *call, Plan *plan) noexcept nogil:
    cdef double keys = <double>plan.rows.count / plan.rows.batch
    cdef double queries = plan.rows.longest if plan.packed_queries else plan.queries
    cdef double products = (plan.group * queries + COST_OF_A_PASS_IN_ROWS) * keys * (
        plan.depth + plan.value_depth
    )
    parallel_ranges(call, plan.groups, products / PRODUCTS_PER_NANOSECOND, attend_sequences, plan)


cdef void attend_sequences(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Plan *plan = <const Plan *>context
    cdef Plan own
    cdef int64_t group, tasks, each = plan.sequence_matrices // plan.group
    for group in range(begin, end):
        if group == begin or group % each == 0:
            plan_sequence(&own, plan, group // each)  # it succeeded in `prepare`
            own.scratch = plan.scratch + worker * plan.worker_bytes
            (<Gathered *>own.scratch)[0] = Gathered(NULL, NULL)
        tasks = own.blocks * own.parts
        own.partial = own.scratch + own.worker_bytes - group * own.parts * own.part_bytes
        attend_each(&own, group * tasks, (group + 1) * tasks, 0)
        if own.parts > 1:
            join_parts(&own, group, group + 1, 0)


# Copies the block's masks without the entries of the rows that were left out between its own.
cdef void close_up_masks(const Plan *plan, AttentionBlock *block, int64_t first,
                         char *space) noexcept nogil:
    cdef int64_t row, query, size
    cdef AttentionMask *mask = block.masks
    cdef int m
    for m in range(ATTENTION_MASKS):
        if not plan.present[FIRST_MASK + m]:
            continue
        size = 1 if mask.rule.is_boolean else sizeof(float)
        for row in range(block.rows if plan.packed_queries else 0):
            query = (first + row) // plan.group
            mask.rows[row] = <const char *>mask.rows[row] + (
                (plan.positions[query] - query) * plan.operands[FIRST_MASK + m].stride * size
            )
        close_up_mask(mask.rows, block.rows, mask.step, size, plan.positions, plan.keys, space)
        mask.step = 1
        mask, space = mask + 1, space + ATTENTION_ROWS * plan.keys * sizeof(float)
