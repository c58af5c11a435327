# Float32 matrix products over packed weights: the engine of MatMul, Conv and the recurrent layers.

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport Call, Epilogue, Packed


cdef extern from "micro/gemm.h" nogil:
    ctypedef struct Lookahead:
        const char *next[4]
        int64_t left[4]
        int count
        float pace

    ctypedef enum Format:
        FORMAT_FLOAT32, FORMAT_BFLOAT16, FORMAT_FLOAT16

    ctypedef struct Panel:
        const float *a
        const float **table
        int64_t a_stride, a_offset, taps, depth, rows, c_stride
        const void *b
        Format format
        int columns
        float *c
        const float *scales
        const float *bias
        const float *addend
        float low, high
        Lookahead *ahead
        bint is_cold, has_streams, in_order


cdef struct Product


# A [depth, columns] matrix as panels of `width` columns, each stored row after row.
cdef struct Matrix:
    void *data
    int64_t depth, columns
    int width
    int format
    bint bfloat16  # its elements, and those of the left operand, are pairs of bfloat16
    const float *scales  # or NULL; powers of two that the stored columns have been divided by
    # Weights of another kind bring a driver, which takes over their products. It runs on this
    # thread alone if the call is NULL. `driver_scratch`, if set, gives the bytes for each thread.
    void (*driver)(const Call *, const Product *) noexcept nogil
    int64_t (*driver_scratch)(const Matrix *, int64_t rows) noexcept nogil


# Writes, for `rows` rows from `row` and `taps` taps from `tap`, where each piece of `a` is:
# table[(t - tap) * rows + (r - row)].
ctypedef void (*Locator)(const void *context, const float **table, int64_t row, int64_t rows,
                         int64_t tap, int64_t taps) noexcept nogil


# c = a b + bias + addend, then the epilogue. Start from `product`, then set what else applies.
cdef struct Product:
    const float *a
    int64_t a_stride, rows
    Matrix b
    float *c
    int64_t c_stride
    const float *bias
    const float *addend  # laid out like c, which it may be
    const Epilogue *epilogue  # its residual excludes an addend
    int64_t first_row  # which row of the epilogue's output, and of the locator, row 0 is
    # If set, each row of `a` is in `taps` equal pieces, which this finds. `a_stride` then only says
    # how much new input a row needs, for fetching ahead.
    Locator locate
    const void *locator_context
    int64_t taps
    # Independent products side by side: each has its own matrix, stored after the previous one's,
    # and its own columns of c. Its columns of `a` start `group_step` after the previous one's.
    int64_t groups, group_step
    const void *next_weights  # to fetch during the last panel; by default what follows b
    # If set, this product is one of many over the same small weights, and this is what the next
    # will touch. It is fetched in place of the rows that follow.
    const Lookahead *upcoming
    char *scratch  # of `scratch_size` bytes; without it a driver may be slower
    # Sums are taken in an order that depends on b alone. `multiply` also obeys the call's setting.
    bint deterministic


# Constant matrices, packed once. Those that lose nothing by it are stored in 16 bits.
cdef class FloatWeights(Packed):
    cdef Matrix matrix
    cdef readonly int64_t count

    # For subclasses: the bytes to leave after the packed matrices, and a look at each panel of the
    # first just after it is packed, as float32. `values` are the panel itself unless it is narrow.
    cdef int64_t spare_bytes(self) noexcept
    cdef void on_packed(self, int64_t index, float *values) noexcept nogil


cdef int64_t l2_cache_bytes() noexcept nogil
cdef int vector_lanes() noexcept nogil

cdef Matrix layout(int64_t depth, int64_t columns) noexcept nogil  # float32; `data` is left to set
cdef int64_t packed_size(const Matrix *matrix) noexcept nogil  # in bytes, a multiple of 64
cdef int64_t stored_width(const Matrix *matrix, int64_t columns) noexcept nogil  # of a panel
cdef const char *weights_at(const Matrix *matrix, int64_t panel, int64_t k) noexcept nogil
cdef int64_t panel_count(const Matrix *matrix) noexcept nogil
# Panels `begin` to `end` as a matrix of their own.
cdef Matrix panels_of(const Matrix *matrix, int64_t begin, int64_t end) noexcept nogil

# Element [k, n] is source[k * k_stride + n * n_stride]. With `taps` above 1, source rows that run
# over (channel, tap), as in a convolution's weights, are reordered to run over (tap, channel).
cdef void pack(const Matrix *matrix, const float *source, int64_t k_stride, int64_t n_stride,
               int64_t taps) noexcept nogil

cdef void round_to_bfloat16(void *to, const float *values, int64_t count) noexcept nogil

cdef Product product(const float *a, int64_t a_stride, int64_t rows, const Matrix *b, float *c,
                     int64_t c_stride) noexcept nogil
cdef int64_t scratch_size(const Matrix *b, int64_t rows, int threads) noexcept nogil
cdef void multiply(const Call *call, const Product *p) noexcept nogil  # on the call's threads
cdef void multiply_alone(const Product *p) noexcept nogil  # on this thread, as within a task
# The same without the matrix's driver; the call may be NULL.
cdef void multiply_plainly(const Call *call, const Product *p) noexcept nogil
# Sets a panel's bias, addend and limits, for steps `begin` to `end` of the depth.
cdef void aim_panel(Panel *panel, const Product *p, int64_t row, int64_t column, int64_t begin,
                    int64_t end) noexcept nogil
# Adds to the lookahead the outputs, residuals and dense inputs of `rows` rows from `row`.
cdef void fetch_rows(Lookahead *ahead, const Product *p, int64_t row, int64_t rows,
                     int64_t work) noexcept nogil
cdef void run_plain_panel(const Panel *panel) noexcept nogil
cdef void run_column(const Panel *panel) noexcept nogil  # for b of width 1
# `count` plain products with single float32 panels that follow each other in memory, with no
# blocking or set-up: product i reads a + i * a_step, and writes rows of b.width at c + i * c_step.
# Cold weights are fetched before what `ahead` lists, which may be up to three ranges.
cdef void multiply_series(const float *a, int64_t a_stride, int64_t a_step, int64_t rows,
                          const Matrix *b, float *c, int64_t c_step, int64_t count,
                          Lookahead *ahead, bint is_cold, bint in_order=*) noexcept nogil


# Adds `count` floats to a lookahead that is to be spread over `work` rows times depth.
cdef inline void look_ahead(Lookahead *ahead, const void *start, int64_t count,
                            int64_t work) noexcept nogil:
    ahead.next[ahead.count], ahead.left[ahead.count] = <const char *>start, 4 * count
    ahead.count += 1
    ahead.pace += <float>(4 * count) / <float>(work + 1)
