#if defined(__GNUC__) && !defined(__clang__)  // or it copies sums from register to register
#pragma GCC optimize("no-tree-ter", "no-tree-coalesce-vars")
#endif
#include "attention_balanced.h"

#include "attention_rows.h"
#include "pair_product.h"

// Of each six steps along the depth, 0 and 1 are an added pair, and 3 and 4 a subtracted one.
enum { PERIOD = 6, MOST_VECTORS = REGISTERS / 8, HEIGHT = LANES < 16 ? 2 : 5 };

// A score's error is about 1e-7 of the query's norm times the largest key's.
#define LARGEST_NORM_PRODUCT 256.0f
// Weights are at most 1. With values of this size the two kinds of rounding error are even.
#define BALANCED_VALUE 0.25f
// An error in proportion to an outlying row of values could drown the other rows.
#define LARGEST_VALUE_RATIO 8.0f
#define LEAST_SQUARES 0x1p-60f
#define MOST_SQUARES 0x1p60f

typedef struct {
    BalancedHead *head;
    int64_t key_stride, value_stride;
    float *queries, *signs, *keys, *key_terms, *value_scales, *value_terms, *values;
} Memory;

INLINE Memory memory_of(const AttentionBlock *block) {
    Memory m = {.head = (BalancedHead *)block->staged};
    const int64_t keys = m.head->keys, runs = (keys + ATTENTION_KEYS - 1) / ATTENTION_KEYS;
    m.key_stride = whole_lines(block->depth), m.value_stride = whole_lines(block->value_depth);
    m.queries = (float *)(m.head + 1), m.signs = m.queries + ATTENTION_ROWS * m.key_stride;
    m.keys = m.signs + m.key_stride, m.key_terms = m.keys + keys * m.key_stride;
    m.value_scales = m.key_terms + whole_lines(keys);
    m.value_terms = m.value_scales + m.value_stride;
    m.values = m.value_terms + runs * m.value_stride;
    return m;
}

// A power of two that is at least sqrt(squares), and at most twice that.
INLINE vf power_above_root(vf squares) { return (vf)((((vi)squares >> 23) + 129) >> 1 << 23); }

// What the pairs add besides the product, negated, for `count` rows that are `stride` apart.
INLINE vf pair_terms(const float *x, int64_t stride, int64_t count) {
    vf added = vf_zero(), subtracted = vf_zero();
    for (; count >= PERIOD; count -= PERIOD, x += PERIOD * stride) {
        added = vf_fma(vf_load(x), vf_load(x + stride), added);
        subtracted = vf_fma(vf_load(x + 3 * stride), vf_load(x + 4 * stride), subtracted);
    }
    return subtracted - added;
}

// Copies a row, and returns the sum of its squares.
INLINE float copy_row(float *to, const float *from, int64_t depth) {
    vf squares = vf_zero();
    for (int64_t d = 0; d < depth; d += LANES) {
        const vf x = vf_load_upto(from + d, depth - d);
        vf_store(to + d, x);
        squares = vf_fma(x, x, squares);
    }
    return vf_sum(squares);
}

static void balance_keys(const AttentionBlock *block, const Memory *m) {
    const int64_t depth = block->depth, paired = depth / PERIOD * PERIOD;
    float largest = 0;
    m->head->largest_key = 0;
    for (int64_t key = 0; key < m->head->keys; key++) {
        const float *row = (const float *)block->keys + key * block->key_stride;
        const float squares = copy_row(m->keys + key * m->key_stride, row, depth);
        if (!(squares < MOST_SQUARES)) return;
        largest = squares > largest ? squares : largest;
    }
    if (largest < LEAST_SQUARES) return;
    m->head->largest_key = sqrtf(largest);
    m->head->key_scale = power_above_root(vf_set(largest))[0];
    for (int64_t d = 0; d < m->key_stride; d++)
        m->signs[d] = d >= paired ? 0 : d % PERIOD == 0 ? -1 : d % PERIOD == 3;
    const float gain = 1 / m->head->key_scale;
    for (int64_t key = 0; key < m->head->keys; key++) {
        float *row = m->keys + key * m->key_stride;
        vf terms = vf_zero();
        for (int64_t d = 0; d < depth; d += LANES) {
            const vf x = vf_load(row + d) * gain;
            const vf next = vf_load_upto(row + d + 1, depth - d - 1) * gain;
            terms = vf_fma(x * vf_load(m->signs + d), next, terms);
            vf_store(row + d, x);
        }
        m->key_terms[key] = vf_sum(terms);
    }
}

static int balance_values(const AttentionBlock *block, const Memory *m) {
    const int64_t keys = m->head->keys, stride = m->value_stride;
    int64_t exponents = 0;
    float largest = 0;
    for (int64_t key = 0; key < keys; key++) {
        const float *row = (const float *)block->values + key * block->value_stride;
        const float squares = copy_row(m->values + key * stride, row, block->value_depth);
        if (!(squares < MOST_SQUARES)) return 0;
        largest = squares > largest ? squares : largest, exponents += float_bits(squares);
    }
    const float typical = float_from_bits(exponents / keys);  // nearly the geometric mean
    if (!(largest <= typical * (LARGEST_VALUE_RATIO * LARGEST_VALUE_RATIO))) return 0;
    for (int64_t d = 0; d < block->value_depth; d += LANES) {
        float *column = m->values + d;
        vf squares = vf_zero();
        for (int64_t key = 0; key < keys; key++)
            squares =
                vf_fma(vf_load(column + key * stride), vf_load(column + key * stride), squares);
        // A column of zeros, or one too small to measure, could not be told from rounding errors.
        const vf used = vf_select(vmask_first(block->value_depth - d), squares, vf_set(1));
        if (vmask_any(vf_less(used, vf_set(LEAST_SQUARES)))) return 0;
        const vf scales = power_above_root(used / (float)keys) * (1 / BALANCED_VALUE);
        const vf gains = 1.0f / scales;
        vf_store(m->value_scales + d, scales);
        for (int64_t first = 0; first < keys; first += ATTENTION_KEYS) {
            const int64_t count = least(ATTENTION_KEYS, keys - first);
            for (int64_t key = first; key < first + count; key++)
                vf_store(column + key * stride, vf_load(column + key * stride) * gains);
            vf_store(m->value_terms + first / ATTENTION_KEYS * stride + d,
                     pair_terms(column + first * stride, stride, count));
        }
    }
    return 1;
}

static void start_head(const AttentionBlock *block, int64_t keys) {
    ((BalancedHead *)block->staged)->keys = keys;
    const Memory m = memory_of(block);
    balance_keys(block, &m);
    m.head->has_values = balance_values(block, &m);
}

// c[i][v] = row_terms[i] + lane_terms[v] + sum of a[i * stride + k * step] b[k][v] and the pairs'
// excess. That is then multiplied by `lane_scales`, or else gains the old c times `carry`.
typedef struct {
    float *c;
    const float *a, *b, *row_terms, *lane_terms, *lane_scales, *carry;
    int64_t stride, step, depth;
    Fetcher *fetcher;
} Operands;

#define EACH_ROW UNROLLED_FOR (int i = 0; i < height; i++)
#define EACH_VECTOR UNROLLED_FOR (int v = 0; v < vectors; v++)

INLINE void pair_step(const int height, const int vectors, vf sums[][MOST_VECTORS], const float *a,
                      int64_t stride, int64_t step, const float *b, const int subtracts) {
    vf b0[MOST_VECTORS], b1[MOST_VECTORS];
    EACH_VECTOR b0[v] = vf_load(b + v * LANES), b1[v] = vf_load(b + (vectors + v) * LANES);
    EACH_ROW {
        const vf a0 = vf_set(a[i * stride]), a1 = vf_set(a[i * stride + step]);
        EACH_VECTOR sums[i][v] = add_pair(a0, a1, b0[v], b1[v], sums[i][v], subtracts);
        IN_THIS_ORDER();
    }
}

INLINE void plain_step(const int height, const int vectors, vf sums[][MOST_VECTORS], const float *a,
                       int64_t stride, const float *b) {
    vf row[MOST_VECTORS];
    EACH_VECTOR row[v] = vf_load(b + v * LANES);
    EACH_ROW {
        const vf factor = vf_set(a[i * stride]);
        EACH_VECTOR sums[i][v] = vf_accumulate(factor, row[v], sums[i][v]);
        IN_THIS_ORDER();
    }
}

INLINE void tile(const int height, const int vectors, const Operands *o, int64_t first,
                 const int64_t stride, const int64_t step) {
    const int width = vectors * LANES;
    const float *a = o->a + first * stride, *b = o->b, *line = NULL;
    const float *end = b + o->depth * width, *end_of_periods = end - o->depth % PERIOD * width;
    float *c = o->c + first * width;
    int64_t gap = 0;
    for (int64_t n = take_lines(o->fetcher, o->depth / 4, &line, &gap); n > 0; n--, line += gap)
        __builtin_prefetch(line, 0, 2);
    vf sums[HEIGHT][MOST_VECTORS];
    EACH_ROW EACH_VECTOR sums[i][v] = vf_load(o->lane_terms + v * LANES) + o->row_terms[first + i];
    for (; b != end_of_periods; a += PERIOD * step, b += PERIOD * width) {
        pair_step(height, vectors, sums, a, stride, step, b, 0);
        plain_step(height, vectors, sums, a + 2 * step, stride, b + 2 * width);
        pair_step(height, vectors, sums, a + 3 * step, stride, step, b + 3 * width, 1);
        plain_step(height, vectors, sums, a + 5 * step, stride, b + 5 * width);
    }
    for (; b != end; a += step, b += width) plain_step(height, vectors, sums, a, stride, b);
    if (o->lane_scales) {
        EACH_ROW EACH_VECTOR sums[i][v] *= vf_load(o->lane_scales + v * LANES);
    } else if (o->carry) {
        EACH_ROW EACH_VECTOR sums[i][v] =
            vf_fma(vf_load(c + i * width + v * LANES), vf_load(o->carry + v * LANES), sums[i][v]);
    }
    EACH_ROW EACH_VECTOR vf_store(c + i * width + v * LANES, sums[i][v]);
}

INLINE void tiles(const int vectors, const Operands *o, int64_t rows, const int64_t stride,
                  const int64_t step) {
    int64_t row = 0;
    for (; row + HEIGHT <= rows; row += HEIGHT) tile(HEIGHT, vectors, o, row, stride, step);
    if (HEIGHT > 4 && row + 4 == rows) tile(HEIGHT - 1, vectors, o, row, stride, step), row += 4;
    for (; row < rows; row++) tile(1, vectors, o, row, stride, step);
}

// One of the two strides is 1. Tiles have MOST_VECTORS vectors, or one fewer.
OUTLINE void multiply_pairs(int vectors, const Operands *o, int64_t rows) {
    if (vectors == MOST_VECTORS && o->step == 1) tiles(MOST_VECTORS, o, rows, o->stride, 1);
    else if (vectors == MOST_VECTORS) tiles(MOST_VECTORS, o, rows, 1, o->step);
    else if (o->step == 1) tiles(MOST_VECTORS - 1, o, rows, o->stride, 1);
    else tiles(MOST_VECTORS - 1, o, rows, 1, o->step);
}

static int take_queries(const AttentionBlock *block, const float *queries, int vectors) {
    const Memory m = memory_of(block);
    const int64_t width = vectors * LANES, depth = block->depth;
    if (vectors < MOST_VECTORS - 1 || m.head->largest_key == 0) return 0;
    const float limit = LARGEST_NORM_PRODUCT / m.head->largest_key;
    for (int row = 0; row < width; row += LANES) {
#define QUERY(d) vf_load(queries + (d) * width + row)
        vf squares = vf_set(LEAST_SQUARES);
        for (int64_t d = 0; d < depth; d++) squares = vf_fma(QUERY(d), QUERY(d), squares);
        const vmask is_small = vf_less(squares, vf_set(limit * limit));
        if (vf_sum(vf_select(is_small, vf_zero(), vf_set(1))) > 0) return 0;
        const vf scales = power_above_root(squares), gains = 1.0f / scales;
        for (int64_t d = 0; d < depth; d++) vf_store(m.queries + d * width + row, QUERY(d) * gains);
        vf_store(m.head->query_scales + row, scales * m.head->key_scale);
        vf_store(m.head->query_terms + row, pair_terms(m.queries + row, width, depth));
    }
    return 1;
}

static int score(const AttentionBlock *block, int64_t key, int count, int vectors, float *scores,
                 float *scratch, Fetcher *fetcher) {
    const Memory m = memory_of(block);
    const Operands operands = {.c = scores,
                               .a = m.keys + key * m.key_stride,
                               .b = m.queries,
                               .row_terms = m.key_terms + key,
                               .lane_terms = m.head->query_terms,
                               .lane_scales = m.head->query_scales,
                               .stride = m.key_stride,
                               .step = 1,
                               .depth = block->depth,
                               .fetcher = fetcher};
    (void)scratch;
    multiply_pairs(vectors, &operands, count);
    return 1;
}

// The sums stay in the balanced values' units until the last run of keys.
static int mix(const AttentionBlock *block, int64_t key, int count, int vectors, float *weights,
               float *sums, const float *carry, float *scratch, Fetcher *fetcher) {
    const Memory m = memory_of(block);
    const int width = vectors * LANES;
    float weight_terms[ATTENTION_ROWS];
    (void)scratch;
    if (!m.head->has_values) return 0;
    for (int row = 0; row < width; row += LANES)
        vf_store(weight_terms + row, pair_terms(weights + row, width, count));
    const Operands operands = {.c = sums,
                               .a = m.values + key * m.value_stride,
                               .b = weights,
                               .row_terms = m.value_terms + key / ATTENTION_KEYS * m.value_stride,
                               .lane_terms = weight_terms,
                               .carry = carry,
                               .stride = 1,
                               .step = m.value_stride,
                               .depth = count,
                               .fetcher = fetcher};
    multiply_pairs(vectors, &operands, block->value_depth);
    for (int64_t d = 0; key + count == m.head->keys && d < block->value_depth; d++)
        for (float *sum = sums + d * width; sum < sums + (d + 1) * width; sum += LANES)
            vf_store(sum, vf_load(sum) * m.value_scales[d]);
    return 1;
}

const TileProducts TARGETED(attention_balanced) = {start_head, take_queries, score, mix};
