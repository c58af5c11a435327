"""8-bit products and convolutions whose weights are not constant, so packed in each call."""

from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset

from ortpy._kernels.conv.window cimport Window, shape_output
from ortpy._kernels.gemm.batches cimport Batches, batch_offsets, plan_batches
from ortpy._kernels.gemm.integer_gemm cimport (
    OUTPUT_FLOATS, OUTPUT_SUMS, IntegerGemmOps, PanelSource, Plan, integer_ops, plan_product,
    read_input_factors, run_product,
)
from ortpy._kernels.gemm.integer_weights cimport WORD
from ortpy._kernels.runtime.core cimport (
    DECLINED, FLOAT32, INT32, Call, Kernel, Tensor, ceil_div, checked_product, checked_sum,
    describe, expect_rank, expect_type, optional_input, parallel_ranges, round_up, span,
)
from ortpy._kernels.tensor.quantise cimport flip_of
from ortpy._kernels.tensor.strided cimport fill

from ortpy._kernels import errors


cdef enum:
    X, WEIGHTS, X_ZERO, WEIGHT_ZEROS, SCALE  # the kernel's inputs

cdef int64_t MAX_INT32_DEPTH = (1ll << 31) // (255 * 255)
cdef const IntegerGemmOps *ops = integer_ops()


# Scratch holds what all batches share: where each panel starts, and each column's zero point, scale
# and bias. Then comes a space for each thread that takes whole batches, or one for all threads: the
# columns' sums, the panels, and what the product itself needs.
cdef struct FedPlan:
    Plan product
    Batches batches
    const Call *call
    int flip
    bint has_zeros, shares_batches
    int64_t padded_columns, shared_bytes, panel_bytes, space_bytes


cdef struct Packing:
    const FedPlan *plan
    const uint8_t *weights
    char *space


cdef class FedIntegerGemm(Kernel):
    """Takes x and the weights, and optionally their zero points and a scale for the sums.

    With a window, x is channels-last and the weights are [filters, *taps, channels of a group].
    Without one this is numpy's matmul. It declines zero points that vary other than by column, and
    scaled sums that might not fit int32.
    """
    cdef Window window
    cdef int64_t groups

    def __init__(self, Window window=None, int64_t groups=1):
        if groups < 1:
            raise errors.InvalidGraph(f"group must be positive, but is {groups}")
        self.window, self.groups = window, groups

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef FedPlan *plan = <FedPlan *>call.plan
        cdef Plan *p = &plan.product
        cdef const Tensor *x_zero = optional_input(call, X_ZERO)
        cdef const Tensor *zeros = optional_input(call, WEIGHT_ZEROS)
        cdef bint is_scaled = optional_input(call, SCALE) != NULL
        memset(p, 0, sizeof(Plan))
        plan.call, plan.flip = call, flip_of(call.inputs[WEIGHTS].dtype, "the weights") ^ 0x80
        if zeros != NULL:
            expect_type(zeros, call.inputs[WEIGHTS].dtype, "the weights' zero point")
        if self.window is None:
            measure_matrices(call, FLOAT32 if is_scaled else INT32)
            if ((x_zero != NULL and x_zero.size != 1)
                    or (zeros != NULL and zeros.size != 1 and zeros.rank != 1)):
                return DECLINED
        else:
            self.measure_filters(call, FLOAT32 if is_scaled else INT32)
        if is_scaled and plan.batches.depth > MAX_INT32_DEPTH:
            return DECLINED
        if zeros != NULL and zeros.size != 1 and zeros.size != plan.batches.columns:
            with gil:
                raise errors.InvalidArgument(
                    f"the weights need 1 or {plan.batches.columns} zero points, not {zeros.size}"
                )
        p.product.output, p.product.x_scale = OUTPUT_FLOATS if is_scaled else OUTPUT_SUMS, 1
        p.product.in_pairs, p.value_size = not ops.has_byte_dot, 1 if ops.has_byte_dot else 2
        read_input_factors(p, call.inputs[X], x_zero, optional_input(call, SCALE), ops.signed_x)
        if call.outputs[0].size and plan.batches.depth:
            lay_out(call, self.groups, zeros)
        return 0

    cdef int measure_filters(self, Call *call, int dtype) except -1 nogil:
        cdef FedPlan *plan = <FedPlan *>call.plan
        cdef Plan *p = &plan.product
        cdef const Tensor *weights = call.inputs[WEIGHTS]
        cdef int rank = self.window.rank
        expect_rank(weights, rank + 2, "the weights")
        cdef int64_t channels = weights.shape[rank + 1]
        self.window.resolve(call.inputs[X], weights.shape + 1, &p.geometry)
        if (p.geometry.channels != checked_product(channels, self.groups)
                or weights.shape[0] % self.groups or span(weights, 1, rank + 1) == 0):
            with gil:
                raise errors.InvalidArgument(
                    f"{p.geometry.channels} channels in {self.groups} group(s) do not fit weights "
                    f"that, with their channels last, are {describe(weights)}"
                )
        plan.batches.count, plan.batches.rank, plan.batches.columns = 1, 0, weights.shape[0]
        plan.batches.depth = plan.batches.n_stride = span(weights, 1, rank + 2)
        plan.batches.k_stride = 1
        p.joins_taps = self.groups == 1 and p.geometry.axes[rank - 1].dilation == 1
        p.run_length = channels * (weights.shape[rank] if p.joins_taps else 1)
        return shape_output(call.outputs[0], dtype, &p.geometry, weights.shape[0])

    cdef int run(self, Call *call) except -1 nogil:
        cdef FedPlan *plan = <FedPlan *>call.plan
        cdef const Batches *batches = &plan.batches
        cdef int64_t index
        if batches.depth == 0:
            fill(call, call.outputs[0], NULL)
            return 0
        describe_columns(plan)
        if plan.shares_batches:
            parallel_ranges(call, batches.count,
                            200 + (batches.rows + 8.0) * plan.panel_bytes / 300, multiply_batches,
                            plan)
        else:
            for index in range(batches.count):
                multiply_batch(call, plan, &plan.product, index, call.scratch + plan.shared_bytes)
        return 0


cdef int measure_matrices(Call *call, int dtype) except -1 nogil:
    cdef FedPlan *plan = <FedPlan *>call.plan
    cdef Plan *p = &plan.product
    plan_batches(&plan.batches, call.inputs[X], call.inputs[WEIGHTS], False, call.outputs[0], dtype)
    p.geometry.batch, p.geometry.output_pixels = plan.batches.rows, 1
    p.geometry.channels = p.run_length = plan.batches.depth
    return 0


cdef int lay_out(Call *call, int64_t groups, const Tensor *zeros) except -1 nogil:
    cdef FedPlan *plan = <FedPlan *>call.plan
    cdef Plan *p = &plan.product
    cdef int64_t columns = plan.batches.columns, i
    plan.has_zeros = zeros == NULL and plan.flip
    for i in range(zeros.size if zeros != NULL else 0):
        plan.has_zeros |= (<uint8_t *>zeros.data)[i] != plan.flip
    plan.has_zeros &= ops.has_byte_dot  # pairs of int16 have theirs taken off
    p.groups, p.group_columns, p.product.columns = groups, columns // groups, columns
    p.group_channels = p.geometry.channels // groups
    p.product.run_count = plan.batches.depth // p.run_length
    p.product.run_steps = ceil_div(p.run_length * p.value_size, WORD)
    p.read_size = WORD * ops.lanes if plan.has_zeros else WORD
    plan.shares_batches = plan.batches.count >= 2 * call.threads
    cdef int64_t own = plan_product(p, 1 if plan.shares_batches else call.threads)
    plan.padded_columns = round_up(columns + ops.panel_width, 16)
    plan.shared_bytes = 12 * plan.padded_columns + round_up(8 * (groups * p.group_panels + 1), 64)
    plan.panel_bytes = round_up(
        checked_product(groups * round_up(p.group_columns, ops.lanes), p.steps * WORD), 64
    )
    plan.space_bytes = checked_sum(4 * plan.padded_columns + plan.panel_bytes, round_up(own, 64))
    call.scratch_size = checked_sum(
        plan.shared_bytes,
        checked_product(plan.space_bytes, call.threads if plan.shares_batches else 1),
    )
    return 0


cdef void describe_columns(FedPlan *plan) noexcept nogil:
    """Fills in the part of the scratch space that all batches share."""
    cdef Plan *p = &plan.product
    cdef const Tensor *given = optional_input(plan.call, WEIGHT_ZEROS)
    cdef int64_t padded = plan.padded_columns, i, width
    cdef int32_t *zeros = <int32_t *>plan.call.scratch
    cdef float *factors = <float *>zeros + padded
    cdef int64_t *starts = <int64_t *>(factors + 2 * padded)
    cdef uint8_t zero
    for i in range(padded):
        zero = 0 if given == NULL else (<uint8_t *>given.data)[min(i, given.size - 1)]
        zeros[i], factors[i], factors[padded + i] = (zero ^ plan.flip ^ 0x80) - 128, 1, 0
    starts[0] = 0
    for i in range(p.groups * p.group_panels):
        width = min(p.group_columns - i % p.group_panels * ops.panel_width, ops.panel_width)
        starts[i + 1] = starts[i] + round_up(width, ops.lanes) * p.steps * WORD
    p.panel_starts, p.product.weight_zeros = starts, zeros if plan.has_zeros else NULL
    p.product.scales, p.product.bias = factors, factors + padded


cdef void multiply_batches(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const FedPlan *plan = <FedPlan *>context
    cdef Plan product = plan.product
    cdef Call alone
    cdef int64_t index
    alone.frame, alone.threads = plan.call.frame, 1
    for index in range(begin, end):
        multiply_batch(&alone, plan, &product, index,
                       plan.call.scratch + plan.shared_bytes + worker * plan.space_bytes)


cdef void multiply_batch(const Call *threads, const FedPlan *plan, Plan *p, int64_t index,
                         char *space) noexcept nogil:
    cdef const Call *call = plan.call
    cdef int64_t in_x, in_weights
    in_x, in_weights = batch_offsets(&plan.batches, index)
    cdef Packing packing = Packing(plan, <uint8_t *>call.inputs[WEIGHTS].data + in_weights, space)
    memset(space, 0, 4 * plan.padded_columns)
    parallel_ranges(threads, p.groups * p.group_panels, p.steps * ops.panel_width / 8.0,
                    pack_panels, &packing)
    p.product.weight_sums, p.panels = <int32_t *>space, space + 4 * plan.padded_columns
    p.product.y = <int32_t *>call.outputs[0].data + index * p.rows * p.product.columns
    run_product(threads, p, <uint8_t *>call.inputs[X].data + in_x,
                space + 4 * plan.padded_columns + plan.panel_bytes)


cdef void pack_panels(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Packing *packing = <Packing *>context
    cdef const FedPlan *plan = packing.plan
    cdef const Plan *p = &plan.product
    cdef int64_t index, first, column
    cdef PanelSource source
    for index in range(begin, end):
        first = index % p.group_panels * ops.panel_width
        column = index // p.group_panels * p.group_columns + first
        source = PanelSource(
            packing.weights + column * plan.batches.n_stride, plan.batches.k_stride,
            plan.batches.n_stride, min(p.group_columns - first, ops.panel_width),
            p.product.run_count, p.run_length, plan.flip, <int32_t *>plan.call.scratch + column,
        )
        ops.pack_quickly(&source, packing.space + 4 * plan.padded_columns + p.panel_starts[index],
                         <int32_t *>packing.space + column)
