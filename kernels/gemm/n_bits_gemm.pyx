# distutils: sources = kernels/native/micro/n_bits_gemm.c
"""Matrix products with block-quantised weights, which stay packed in memory."""

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport (
    FLOAT32, UINT8, Call, Epilogue, Isa, Kernel, Packed, Storage, Tensor,
    active_isa, ceil_div, checked_product, describe, expect_type, parallel_for, parallel_ranges,
    round_up, span,
)
from ortpy._kernels.gemm.float_gemm cimport (
    Matrix, Product, layout as float_layout, multiply_alone, product,
)
from ortpy._kernels.gemm.tiling cimport (
    Piece, Tiling, next_piece, share_items, start_task, task_count, tiling,
)
from ortpy._kernels.tensor.quantise cimport shape_columns

import numpy as np

from ortpy._kernels import errors


cdef extern from "micro/n_bits_gemm.h" nogil:
    ctypedef enum FactorType:
        FACTORS_FLOAT32, FACTORS_FLOAT16, FACTORS_BFLOAT16
    ctypedef struct BlockHeader:
        pass
    ctypedef struct NBitsLayout:
        int bits, block, has_zeros, has_levels
        float levels[16]
        FactorType factors
        int64_t depth, blocks, columns, header_size, panel_size
    ctypedef struct NBitsProduct:
        NBitsLayout layout
        const char *x
        int64_t x_stride
        const float *bias
        const Epilogue *epilogue
        float *y
        bint deterministic
    ctypedef struct NBitsGemmOps:
        int panel_width, tile_rows, integer_bits, integer_block
        void (*quantise)(const float *, int64_t, char *, int, int) noexcept nogil
        void (*multiply_quantised)(const NBitsProduct *, const char *, int64_t, int64_t, int64_t,
                                   char *) noexcept nogil
        void (*multiply_floats)(const NBitsProduct *, const char *, int64_t, int64_t, int64_t,
                                char *) noexcept nogil
        void (*expand)(const NBitsLayout *, const char *, float *, int64_t, int64_t) noexcept nogil
    const NBitsGemmOps *n_bits_gemm_for(Isa isa)


cdef const NBitsGemmOps *ops = n_bits_gemm_for(active_isa())

cdef enum:
    EXPANDED_ROWS = 25  # from which float activations are faster with weights expanded to floats
    CACHED_ROWS = 512 << 10  # bytes of activations that stay in cache between panels
    FEWEST_ROWS = 256  # in a block, for each of which the weights are unpacked anew
    TASK_PRODUCTS = 150000  # multiply-adds that are worth handing to another thread
    LONG_TASK_PRODUCTS = 20000000  # and those beyond which smaller tasks even out their speeds


def integer_block(int bits, int64_t block):
    """The block in which to quantise activations for such weights, or 0 if floats are as fast."""
    return min(block, ops.integer_block) if bits <= ops.integer_bits else 0


cdef tuple narrowest(factors):
    """Float32 values in the smallest type that holds them exactly."""
    bits = factors.view(np.uint32)
    if not (bits & 0xFFFF).any():
        return FACTORS_BFLOAT16, (bits >> 16).astype(np.uint16)
    with np.errstate(all="ignore"):
        halves = factors.astype(np.float16)
    return (FACTORS_FLOAT16, halves) if (halves == factors).all() else (FACTORS_FLOAT32, factors)


cdef object by_panel(array):
    """[columns, blocks, n] as [panels, blocks, n, panel width]."""
    if missing := round_up(len(array), ops.panel_width) - len(array):
        array = np.pad(array, ((0, missing), (0, 0), (0, 0)))
    return array.reshape(-1, ops.panel_width, *array.shape[1:]).transpose(0, 2, 3, 1)


cdef class NBitsWeights(Packed):
    """`quantised` is uint8 [columns, blocks, bytes]; `scales` and `zeros` are [columns, blocks].

    Without `zeros`, the zero point is the middle value. With 16 `levels`, values pick among those.
    """
    cdef NBitsLayout blocks

    def __init__(self, quantised, scales, zeros, int bits, int64_t depth, levels=None):
        cdef NBitsLayout *m = &self.blocks
        cdef int64_t size = quantised.shape[2]
        m.bits, m.depth, m.columns, m.blocks = bits, depth, quantised.shape[0], quantised.shape[1]
        m.block = size * 8 // bits if bits in (4, 8) else 0
        if (m.block < 16 or m.block % 16 or not quantised.size
                or m.blocks != ceil_div(depth, m.block)):
            raise errors.InvalidGraph(f"weights of shape {quantised.shape} do not fit their depth")
        if levels is not None:
            m.has_levels, m.levels = True, levels
        factors = [np.asarray(scales, np.float32)]
        if zeros is not None and (offsets := np.asarray(zeros, np.float32) - 2.0**(bits - 1)).any():
            factors.append(offsets)
            m.has_zeros = True
        m.factors, header = narrowest(np.stack(factors, -1))
        header = np.ascontiguousarray(by_panel(header))
        words = by_panel(np.ascontiguousarray(quantised).view(np.uint32))
        m.header_size = header[0, 0].nbytes
        m.panel_size = m.blocks * (m.header_size + size * ops.panel_width)
        self.storage = Storage(len(words) * m.panel_size)
        memory = np.frombuffer(self.storage, np.uint32).reshape(len(words), m.blocks, -1)
        memory[:, :, :m.header_size // 4] = header.reshape(len(words), m.blocks, -1).view(np.uint32)
        memory[:, :, m.header_size // 4:].reshape(words.shape)[...] = words

    def layout(self):
        return self.blocks

    def adopt(self, layout, Storage storage not None):
        self.blocks, self.storage = layout, storage


cdef int expect_depth(const Tensor *x, int dtype, int64_t depth) except -1 nogil:
    expect_type(x, dtype, "A")
    if x.rank == 0 or x.shape[x.rank - 1] != depth:
        with gil:
            raise errors.InvalidArgument(f"K is {depth}, but A is {describe(x)}")
    return 0


cdef int64_t quantised_size(int64_t depth, int block) noexcept nogil:
    return ceil_div(depth, block) * (block + sizeof(BlockHeader))


cdef struct Rows:
    const float *x
    char *y
    int64_t depth
    int block, bits


cdef void quantise_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Rows *r = <Rows *>context
    cdef int64_t row, size = quantised_size(r.depth, r.block)
    for row in range(begin, end):
        ops.quantise(r.x + row * r.depth, r.depth, r.y + row * size, r.block, r.bits)


cdef class QuantiseForNBits(Kernel):
    """Turns the last axis into blocks of int8, as NBitsGemm takes it for such weights."""
    cdef Rows rows

    def __init__(self, int64_t depth, int block, int bits):
        if block < 16 or block % 16 or integer_block(bits, block) != block:
            raise errors.InvalidGraph(f"cannot quantise blocks of {block} for {bits}-bit weights")
        self.rows = Rows(NULL, NULL, depth, block, bits)

    cdef int prepare(self, Call *call) except -1 nogil:
        expect_depth(call.inputs[0], FLOAT32, self.rows.depth)
        return shape_columns(call.outputs[0], UINT8, call.inputs[0],
                             quantised_size(self.rows.depth, self.rows.block))

    cdef int run(self, Call *call) except -1 nogil:
        cdef Rows rows = self.rows
        rows.x, rows.y = <float *>call.inputs[0].data, <char *>call.outputs[0].data
        parallel_ranges(call, call.inputs[0].size // rows.depth, 0.3 * rows.depth, quantise_rows,
                        &rows)
        return 0


cdef enum Method:
    INTEGERS, FLOATS, EXPANDED


cdef struct Plan:
    NBitsProduct product
    Method method
    const char *panels
    char *scratch
    Tiling tiling  # its panels are `width` columns wide
    int64_t worker_scratch, rows, width


cdef void multiply(void *context, int64_t task, int worker) noexcept nogil:
    cdef Plan *p = <Plan *>context
    cdef char *scratch = p.scratch + worker * p.worker_scratch
    cdef Piece piece = start_task(&p.tiling, task)
    cdef int64_t index, column
    cdef const char *panel
    while next_piece(&p.tiling, &piece):
        for index in range(piece.first_panel, piece.end_panel):
            column = index * p.width
            panel = p.panels + column // ops.panel_width * p.product.layout.panel_size
            if p.method == INTEGERS:
                ops.multiply_quantised(&p.product, panel, piece.row, piece.rows, column, scratch)
            elif p.method == FLOATS:
                ops.multiply_floats(&p.product, panel, piece.row, piece.rows, column, scratch)
            else:
                multiply_expanded(p, panel, piece.row, piece.rows, column, <float *>scratch)


cdef void multiply_expanded(Plan *p, const char *panel, int64_t row, int64_t rows, int64_t column,
                            float *scratch) noexcept nogil:
    cdef NBitsLayout *m = &p.product.layout
    cdef const Epilogue *epilogue = p.product.epilogue
    cdef Matrix b = float_layout(m.depth, min(p.width, m.columns - column))
    cdef float *y = p.product.y + row * m.columns + column
    cdef int64_t i
    b.data = scratch
    for i in range(ceil_div(b.columns, ops.panel_width)):
        ops.expand(m, panel + i * m.panel_size, scratch + i * ops.panel_width, b.width,
                   b.width - i * ops.panel_width)
    cdef Product floats = product(
        <float *>p.product.x + row * m.depth, m.depth, rows, &b, y, m.columns
    )
    floats.bias, floats.deterministic = p.product.bias + column, p.product.deterministic
    multiply_alone(&floats)
    if epilogue:
        epilogue.whole(epilogue, y, m.columns, row, rows, column, b.columns)


cdef class NBitsGemm(Kernel):
    """Takes float32, or with `quantised` the output of QuantiseForNBits."""
    cdef NBitsWeights weights
    cdef bytes bias
    cdef NBitsProduct product
    cdef bint quantised

    def __init__(self, NBitsWeights weights not None, bias, bint quantised):
        cdef NBitsLayout m = weights.blocks
        if quantised and (m.has_levels or integer_block(m.bits, m.block) != m.block):
            raise errors.InvalidGraph("these weights cannot be multiplied with integers")
        padded = np.zeros(round_up(m.columns, ops.panel_width), np.float32)
        padded[:m.columns] = 0 if bias is None else bias
        self.weights, self.bias, self.quantised = weights, padded.tobytes(), quantised
        self.product.layout, self.product.bias = m, <const float *><const char *>self.bias
        self.product.x_stride = quantised_size(m.depth, m.block) if quantised else 4 * m.depth
        self.flushes_denormals = True

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *p = <Plan *>call.plan
        cdef NBitsLayout *m = &self.product.layout
        cdef Tensor *x = call.inputs[0]
        if self.quantised:
            expect_depth(x, UINT8, self.product.x_stride)
        else:
            expect_depth(x, FLOAT32, m.depth)
        p.rows, p.width = span(x, 0, x.rank - 1), ops.panel_width
        if self.quantised:
            p.method, p.worker_scratch = INTEGERS, round_up(2 * m.panel_size, 64)
        elif (p.rows < EXPANDED_ROWS or call.frame.deterministic) and m.depth % 8 == 0:
            p.method, p.worker_scratch = FLOATS, 0
        else:
            p.method, p.width = EXPANDED, float_layout(m.depth, 1 << 10).width
            p.worker_scratch = round_up(checked_product(m.depth, p.width * sizeof(float)), 64)
        call.scratch_size = checked_product(p.worker_scratch, call.threads)
        return shape_columns(call.outputs[0], FLOAT32, x, m.columns)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *p = <Plan *>call.plan
        cdef NBitsLayout *m = &self.product.layout
        cdef double products = <double>max(p.rows, 4) * m.depth * m.columns
        p.product, p.scratch = self.product, call.scratch
        p.panels = <char *>self.weights.storage.data
        p.product.x, p.product.y = <char *>call.inputs[0].data, <float *>call.outputs[0].data
        p.product.epilogue, p.product.deterministic = call.epilogue, call.frame.deterministic
        cdef int64_t most_rows = max(CACHED_ROWS // p.product.x_stride, FEWEST_ROWS)
        p.tiling = tiling(p.rows, ops.tile_rows, round_up(most_rows, ops.tile_rows), 1,
                          ceil_div(m.columns, p.width))
        share_items(&p.tiling,
                    task_count(products, call.threads, TASK_PRODUCTS, LONG_TASK_PRODUCTS), 1)
        parallel_for(call, p.tiling.tasks, multiply, p)
        return 0
