#if defined(__GNUC__) && !defined(__clang__)  // or it copies sums from register to register
#pragma GCC optimize("no-tree-ter", "no-tree-coalesce-vars")
#endif
#include "inner_product.h"

#include "float16.h"
#include "gemm_frame.h"
#include "pair_product.h"

#define PERIOD 6   // steps of the depth
#define FETCHES 3  // cache lines in a period; twice as many if the rows are few
// Four vectors fill 32 registers: 20 sums, two rows of b, two values of a and two factors. Narrower
// targets only have to be right.
#define HEIGHT_FOR(vectors) (LANES < 16 ? 2 : (vectors) == 4 ? 5 : 6)

INLINE void pair_step(vf sums[][MAX_VECTORS], const float *a, const float *b, int rows, int vectors,
                      int subtracts) {
    vf b0[MAX_VECTORS], b1[MAX_VECTORS];
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        b0[v] = vf_load(b + v * LANES), b1[v] = vf_load(b + (vectors + v) * LANES);
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        vf a0 = vf_set(a[r * STAGED_STRIDE]), a1 = vf_set(a[r * STAGED_STRIDE + 1]);
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[r][v] = add_pair(a0, a1, b0[v], b1[v], sums[r][v], subtracts);
        IN_THIS_ORDER();
    }
}

INLINE void plain_step(vf sums[][MAX_VECTORS], const float *a, const float *b, int rows,
                       int vectors) {
    vf weights[MAX_VECTORS];
    UNROLLED_FOR (int v = 0; v < vectors; v++) weights[v] = vf_load(b + v * LANES);
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        vf value = vf_set(a[r * STAGED_STRIDE]);
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[r][v] = vf_accumulate(value, weights[v], sums[r][v]);
        IN_THIS_ORDER();
    }
}

INLINE void tile(const Panel *p, int64_t row, const Fetcher *fetcher, int rows, int vectors,
                 Format format) {
    const InnerPanel *inner = (const InnerPanel *)p;
    const RowBalance *balance = inner->rows + row;
    const int64_t width = vectors * LANES, depth = p->depth, fetch_step = fetcher->step;
    const char *fetch = fetcher->next;
    const float *b = p->b, *a = p->a + row * STAGED_STRIDE;
    vf sums[MAX_ROWS][MAX_VECTORS];
    (void)format;
    if (p->is_cold) fetch_outputs(p, row, rows, vectors);
    EACH_SUM sums[r][v] = vf_load(inner->terms + v * LANES) + vf_set(balance[r].term);
    const float *const end = a + depth, *const end_of_periods = end - depth % PERIOD;
    for (; a != end_of_periods; fetch += fetch_step) {
        UNROLLED_FOR (int f = 0; f < FETCHES; f++) __builtin_prefetch(fetch + 64 * f, 0, 2);
        if (__builtin_expect(fetch_step > 64 * FETCHES, 0))
            UNROLLED_FOR (int f = FETCHES; f < 2 * FETCHES; f++)
                __builtin_prefetch(fetch + 64 * f, 0, 2);
        UNROLLED_FOR (int half = 0; half < 2; half++, a += 3, b += 3 * width) {
            pair_step(sums, a, b, rows, vectors, half);
            plain_step(sums, a + 2, b + 2 * width, rows, vectors);
        }
    }
    for (; a != end; a++, b += width) plain_step(sums, a, b, rows, vectors);
    EACH_SUM sums[r][v] *= vf_set(balance[r].scale);
    store_tile(p, sums, row, rows, vectors);
}

#define UP_TO_2(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__)
#define UP_TO_5(X, ...) \
    UP_TO_2(X, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) X(5, __VA_ARGS__)
#if LANES == 16
#define HEIGHTS UP_TO_6
DEFINE_TILES(UP_TO_5, four_vectors, 4, FORMAT_FLOAT32)
#else
#define HEIGHTS UP_TO_2
#endif
DEFINE_TILES(HEIGHTS, one_vector, 1, FORMAT_FLOAT32)
DEFINE_TILES(HEIGHTS, two_vectors, 2, FORMAT_FLOAT32)
#if MAX_VECTORS == 4
DEFINE_TILES(HEIGHTS, three_vectors, 3, FORMAT_FLOAT32)
#if LANES < 16
DEFINE_TILES(HEIGHTS, four_vectors, 4, FORMAT_FLOAT32)
#endif
static const Tile *const by_vectors[] = {one_vector, two_vectors, three_vectors, four_vectors};
#else
static const Tile *const by_vectors[] = {one_vector, two_vectors};
#endif

static void panel(const InnerPanel *inner) {
    const Panel *p = &inner->panel;
    const int vectors = (p->columns + LANES - 1) / LANES, height = HEIGHT_FOR(vectors);
    const int64_t step = (int64_t)(p->ahead->pace * (float)(height * PERIOD)) + 1;
    run_tiles(p, by_vectors[vectors - 1], height, (p->rows + height - 1) / height,
              step < 128 * FETCHES ? step : 128 * FETCHES, p->depth / PERIOD);
}

// The power of two nearest to sqrt(squares) / BALANCED_NORM, for a normal number.
INLINE float scale_for(float squares) {
    return float_from_bits(((float_bits(squares) >> 24) + 64) << 23) * (1 / BALANCED_NORM);
}

// Sums of squares outside these limits have lost values, or leave too little room for the scales.
static const float LEAST_SQUARES = 0x1p-90f, MOST_SQUARES = 0x1p90f;

static int find_scales(const ColumnBalance *c, float *scales, float *inverses) {
    for (int n = 0; n < c->width; n += LANES) {
        // The second sum is for columns so small that the first underflows.
        vf squares = vf_zero(), magnified = vf_zero(), largest = vf_zero();
        for (int64_t k = 0; k < c->depth; k++) {
            vf value = vf_load(c->values + k * c->width + n), large = value * 0x1p80f;
            squares += value * value, magnified += large * large;
            largest = vf_at_least(largest, vf_abs(value));
        }
        for (int i = 0; i < LANES; i++) {
            if (!(squares[i] < MOST_SQUARES)) return 0;
            float scale = squares[i] > LEAST_SQUARES     ? scale_for(squares[i])
                          : magnified[i] > LEAST_SQUARES ? scale_for(magnified[i]) * 0x1p-80f
                                                         : 0x1p-120f;
            scales[n + i] = largest[i] ? scale : 0, inverses[n + i] = 1 / scale;
        }
    }
    return 1;
}

// The factor of x[k] x[k + 1] in the term of a row or a column x, from any k within a period on.
static const float SIGNS[] = {-1, 0, 0, 1, 0, 0, -1, 0, 0, 1, 0, 0, -1, 0, 0, 1, 0, 0, -1, 0, 0};

static int balance_columns(const ColumnBalance *c) {
    float scales[MAX_VECTORS * LANES], inverses[MAX_VECTORS * LANES], *terms = c->terms;
    const int width = c->width;
    if (!find_scales(c, scales, inverses)) return 0;
    memcpy(c->scales, scales, width * sizeof *scales);
    for (int64_t begin = 0; begin < c->depth; begin += c->slab, terms += width) {
        const int64_t depth = c->depth - begin < c->slab ? c->depth - begin : c->slab;
        float *const values = c->values + begin * width;
        for (int64_t k = 0; k < depth; k++) {
            vf gain = vf_zero();
            for (int n = 0; n < width; n += LANES) {
                vf value = vf_load(values + k * width + n) * vf_load(inverses + n);
                vf_store(values + k * width + n, value);
                gain += value * value;
            }
            c->gains[begin + k] += vf_sum(gain);
        }
        for (int n = 0; n < width; n += LANES) {
            vf term = vf_zero();
            for (const float *b = values + n; b < values + depth / PERIOD * PERIOD * width;
                 b += PERIOD * width)
                term += vf_load(b + 3 * width) * vf_load(b + 4 * width) -
                        vf_load(b) * vf_load(b + width);
            vf_store(terms + n, term);
        }
    }
    return 1;
}

// A row whose large values meet only small weights, as an unnormalised feature does, would have its
// small result swamped by their rounding. It may cost a factor of 16 in accuracy, and no more.
static const float LEAST_GAIN = 1.0f / 256;

// `next` is a row to fetch meanwhile: rows are too short for the hardware to get ahead of them.
INLINE RowBalance measure_row(const float *a, const char *next, int64_t depth, const float *gains,
                              float usual_gain) {
    const int64_t paired = depth / PERIOD * PERIOD;
    // Three vectors hold whole periods, so each of them has its signs in the same lanes every time.
    vf squares = vf_zero(), passed = vf_zero(), neighbours[3] = {0}, term = vf_zero();
    int64_t k = 0;
#define MEASURE(left, pairs)                                                               \
    UNROLLED_FOR (int v = 0; v < 3; v++, k += LANES) {                                     \
        if ((left) <= 0) break;                                                            \
        __builtin_prefetch(next + 4 * k);                                                  \
        vf value = vf_load_upto(a + k, left), square = value * value;                      \
        squares += square, passed = vf_fma(square, vf_load_upto(gains + k, left), passed); \
        neighbours[v] = vf_fma(value, vf_load_upto(a + k + 1, pairs), neighbours[v]);      \
    }
    while (k + 3 * LANES < paired) MEASURE(LANES, LANES)
    while (k < depth) MEASURE(depth - k, k + 1 < paired ? paired - k - 1 : 0)
    UNROLLED_FOR (int v = 0; v < 3; v++)
        term = vf_fma(neighbours[v], vf_load(SIGNS + v * LANES % PERIOD), term);
    const float total = vf_sum(squares);
    if (!(total > LEAST_SQUARES && total < MOST_SQUARES)) return (RowBalance){0, 0};
    if (vf_sum(passed) < total * usual_gain * LEAST_GAIN) return (RowBalance){0, 0};
    return (RowBalance){scale_for(total), vf_sum(term)};
}

static void balance_rows(float *to, RowBalance *balances, const float *from, int64_t from_stride,
                         int64_t rows, int64_t depth, const float *gains, float usual_gain) {
    enum { GROUP = 4 };  // rows whose long chains of reductions overlap, and which stay in cache
    for (int64_t first = 0; first < rows; first += GROUP) {
        const int64_t end = first + GROUP < rows ? first + GROUP : rows;
        for (int64_t r = first; r < end; r++) {
            const float *next = from + (r + 2 < rows ? r + 2 : r) * from_stride;
            balances[r] =
                measure_row(from + r * from_stride, (const char *)next, depth, gains, usual_gain);
        }
        for (int64_t r = first; r < end; r++) {
            const float inverse = balances[r].scale ? 1 / balances[r].scale : 1;
            const float *a = from + r * from_stride;
            float *copy = to + r * STAGED_STRIDE;
            balances[r].term *= inverse * inverse;
            int64_t k = 0;
#pragma GCC unroll 4
            for (; k + LANES <= depth; k += LANES) vf_store(copy + k, vf_load(a + k) * inverse);
            if (k < depth) vf_store(copy + k, vf_load_n(a + k, (int)(depth - k)) * inverse);
        }
    }
}

static void widen(float *to, int width, const uint16_t *from, int stride, int64_t depth,
                  Format format, const float *scales) {
    vf inverses[MAX_VECTORS];
    UNROLLED_FOR (int v = 0; v < MAX_VECTORS; v++) {
        vf scale = scales && v * LANES < width ? vf_load(scales + v * LANES) : vf_set(1);
        inverses[v] = vf_select(vf_equal(scale, vf_zero()), scale, 1 / scale);
    }
    for (int64_t k = 0; k < depth; k++, to += width, from += stride)
        UNROLLED_FOR (int v = 0; v < MAX_VECTORS; v++)
            if (v * LANES < width)
                vf_store(to + v * LANES, load_weights(from, v * LANES, format) * inverses[v]);
}

const InnerProductOps TARGETED(inner_product) = {
    HEIGHT_FOR(MAX_VECTORS), panel, balance_columns, balance_rows, widen,
};
