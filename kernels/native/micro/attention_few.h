// Attention for few rows, as when a model generates: bound by reading the keys and values once.
//
// Vectors lie along the heads. Each is widened in a register and used for several rows at once,
// while what lies one block further on is fetched.
#pragma once
#include "attention_rows.h"

enum {
    FEW_ROWS = LANES == 16 ? 8 : LANES - 2,
    ROWS_TOGETHER = REGISTERS == 32 ? 4
    : LANES == 8                    ? 3
                                    : 2,
    KEYS_TOGETHER = 4
};

#define FOUR_LANES(F, first, odd) \
    F(first, odd), F(first + 1, odd), F(first + 2, odd), F(first + 3, odd)
#if LANES == 16
#define ALL_LANES(F, odd) \
    FOUR_LANES(F, 0, odd), FOUR_LANES(F, 4, odd), FOUR_LANES(F, 8, odd), FOUR_LANES(F, 12, odd)
#elif LANES == 8
#define ALL_LANES(F, odd) FOUR_LANES(F, 0, odd), FOUR_LANES(F, 4, odd)
#else
#define ALL_LANES(F, odd) FOUR_LANES(F, 0, odd)
#endif
// The even or the odd lanes of each four, from a and then from b; and the even or the odd fours.
#define OF_EACH_FOUR(lane, odd) ((lane) / 4 * 4 + (lane) % 2 * 2 + odd + (lane) % 4 / 2 * LANES)
#define OF_THE_FOURS(lane, odd) (((lane) / 4 * 2 + odd) * 4 + (lane) % 4)
#define ADD_NEIGHBOURS(F, a, b)                       \
    (__builtin_shufflevector(a, b, ALL_LANES(F, 0)) + \
     __builtin_shufflevector(a, b, ALL_LANES(F, 1)))

// Each four lanes of the result hold the sums of those lanes of a, b, c and d.
INLINE vf add_within_fours(vf a, vf b, vf c, vf d) {
    const vf ab = ADD_NEIGHBOURS(OF_EACH_FOUR, a, b), cd = ADD_NEIGHBOURS(OF_EACH_FOUR, c, d);
    return ADD_NEIGHBOURS(OF_EACH_FOUR, ab, cd);
}

// The result's i-th four lanes are the sum of all the fours of parts[i].
INLINE vf add_fours(const vf parts[LANES / 4]) {
#if LANES == 4
    return parts[0];
#elif LANES == 8
    return ADD_NEIGHBOURS(OF_THE_FOURS, parts[0], parts[1]);
#else
    const vf low = ADD_NEIGHBOURS(OF_THE_FOURS, parts[0], parts[1]);
    const vf high = ADD_NEIGHBOURS(OF_THE_FOURS, parts[2], parts[3]);
    return ADD_NEIGHBOURS(OF_THE_FOURS, low, high);
#endif
}

// Some of a block's keys or values. The stride is in bytes. Only floats may end within a vector.
typedef struct {
    const char *first;
    int64_t stride, depth;
    int format, count;
} StoredRows;

// The address may lie beyond the last row, so it is computed as an integer.
INLINE void fetch_next_block(const char *p, int64_t stride) {
    __builtin_prefetch((const void *)((uintptr_t)p + ATTENTION_KEYS * stride), 0, 3);
}

#define EACH_ROW UNROLLED_FOR (int r = 0; r < rows; r++)
#define EACH_KEY UNROLLED_FOR (int k = 0; k < KEYS_TOGETHER; k++)

// Row r's scores go to `scores + r * ATTENTION_KEYS`, in whole vectors.
INLINE void score_rows(const int rows, const int format, const StoredRows *stored,
                       const float *const *queries, float *scores) {
    const StoredRows s = *stored;
    const int size = stored_size(format);
    const char *next = s.first, *last = s.first + (s.count - 1) * s.stride;
    for (int first = 0; first < s.count; first += LANES) {
        vf parts[ROWS_TOGETHER][LANES / KEYS_TOGETHER];
        for (int part = 0; part < LANES / KEYS_TOGETHER; part++) {
            const char *keys[KEYS_TOGETHER];
            vf sums[ROWS_TOGETHER][KEYS_TOGETHER], entries[KEYS_TOGETHER];
            EACH_KEY {
                keys[k] = next, next += next < last ? s.stride : 0;
                EACH_ROW sums[r][k] = vf_zero();
            }
            int64_t d = 0;
            for (; d + LANES <= s.depth; d += LANES) {
                EACH_KEY {
                    fetch_next_block(keys[k] + d * size, s.stride);
                    entries[k] = load_stored(keys[k] + d * size, format);
                }
                EACH_ROW {
                    const vf query = vf_load(queries[r] + d);
                    EACH_KEY sums[r][k] = vf_fma(query, entries[k], sums[r][k]);
                }
            }
            if (format == STORED_FLOAT32 && d < s.depth) {
                EACH_KEY entries[k] = vf_load_n((const float *)keys[k] + d, s.depth - d);
                EACH_ROW {
                    const vf query = vf_load_n(queries[r] + d, s.depth - d);
                    EACH_KEY sums[r][k] = vf_fma(query, entries[k], sums[r][k]);
                }
            }
            EACH_ROW parts[r][part] =
                add_within_fours(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
        }
        EACH_ROW vf_store(scores + r * ATTENTION_KEYS + first, add_fours(parts[r]));
    }
}

// sums = sums * carry + weights values, over `vectors` vectors from entry `d` on. Only a single
// vector may be cut short by the end of the row.
INLINE void mix_vectors(const int rows, const int format, const int vectors, const StoredRows s,
                        int64_t d, const float *weights, const float *carries, float *sums,
                        int64_t sum_stride) {
    const int size = stored_size(format),
              is_whole = vectors > 1 || format != STORED_FLOAT32 || d + LANES <= s.depth;
    const char *values = s.first + d * size;
    vf totals[ROWS_TOGETHER][4];
    EACH_ROW UNROLLED_FOR (int v = 0; v < vectors; v++) totals[r][v] = vf_zero();
    for (int j = 0; j < s.count; j++, values += s.stride)
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            const char *p = values + v * LANES * size;
            if (v * LANES * size % 64 == 0) fetch_next_block(p, s.stride);
            const vf entries =
                is_whole ? load_stored(p, format) : vf_load_n((const float *)p, s.depth - d);
            EACH_ROW totals[r][v] =
                vf_fma(vf_set(weights[r * ATTENTION_KEYS + j]), entries, totals[r][v]);
        }
    EACH_ROW UNROLLED_FOR (int v = 0; v < vectors; v++) {
        float *sum = sums + r * sum_stride + d + v * LANES;
        vf_store(sum, vf_fma(vf_load(sum), vf_set(carries[r]), totals[r][v]));
    }
}

INLINE void mix_rows(const int rows, const int format, const StoredRows *s, const float *weights,
                     const float *carries, float *sums, int64_t sum_stride) {
    int64_t d = 0;
    for (; d + 4 * LANES <= s->depth; d += 4 * LANES)
        mix_vectors(rows, format, 4, *s, d, weights, carries, sums, sum_stride);
    for (; d < s->depth; d += LANES)
        mix_vectors(rows, format, 1, *s, d, weights, carries, sums, sum_stride);
}

#undef EACH_ROW
#undef EACH_KEY

#define FOR_ROWS(function, rows, ...)                                                           \
    if (rows == 1) function(1, __VA_ARGS__);                                                    \
    else if (rows == 2 || ROWS_TOGETHER == 2) function(2, __VA_ARGS__);                         \
    else if (rows == 3 || ROWS_TOGETHER == 3) function(ROWS_TOGETHER < 3 ? 2 : 3, __VA_ARGS__); \
    else function(ROWS_TOGETHER, __VA_ARGS__)
#define FOR_ROWS_AND_FORMAT(function, rows, stored, ...)               \
    if (stored->format == STORED_FLOAT16) {                            \
        FOR_ROWS(function, rows, STORED_FLOAT16, stored, __VA_ARGS__); \
    } else if (stored->format == STORED_INT8) {                        \
        FOR_ROWS(function, rows, STORED_INT8, stored, __VA_ARGS__);    \
    } else {                                                           \
        FOR_ROWS(function, rows, STORED_FLOAT32, stored, __VA_ARGS__); \
    }

OUTLINE void score_some(int rows, const StoredRows *keys, const float *const *queries,
                        float *scores){FOR_ROWS_AND_FORMAT(score_rows, rows, keys, queries, scores)}

OUTLINE void mix_some(int rows, const StoredRows *values, const float *weights,
                      const float *carries, float *sums, int64_t sum_stride) {
    FOR_ROWS_AND_FORMAT(mix_rows, rows, values, weights, carries, sums, sum_stride)
}

// bfloat16, and narrow rows that end within a vector, are rare. They are widened into `space`.
static StoredRows stored_rows(const void *rows, int format, int64_t stride, int64_t depth,
                              int64_t key, int count, float *space) {
    const int size = stored_size(format);
    const char *first = (const char *)rows + key * stride * size;
    if (format == STORED_FLOAT32 || (format != STORED_BFLOAT16 && depth % LANES == 0))
        return (StoredRows){first, stride * size, depth, format, count};
    for (int j = 0; j < count; j++)
        for (int64_t i = 0; i < depth * size; i += 64)
            fetch_next_block(first + j * stride * size + i, stride * size);
    float_rows(rows, format, stride, 1, depth, key, count, space);
    return (StoredRows){(const char *)space, depth * sizeof(float), depth, STORED_FLOAT32, count};
}

// Turns one row's products into weights, and returns the factor for what was summed before them.
static float weigh_row(const AttentionBlock *block, int row, int64_t key, int count, int active,
                       Softmax *softmax, float *scores) {
    const int skipped = most(0, least(block->first[row] - key, count));
    const int seen = most(0, least(block->end[row] - key, count));
    const vf hidden = vf_set(-INFINITY);
    vf peaks = vf_set(softmax->peaks[row]), totals = vf_zero();
    for (int j = 0; j < count; j += LANES) {
        vf v = vf_load(scores + j) * block->scale;
        if (block->softcap) v = vf_tanh(v / block->softcap) * block->softcap;
        for (int m = 0; m < block->mask_count && j < seen; m++)
            if (active >> m & 1)
                v = masked(v, mask_entries(&block->masks[m], row, key + j, seen - j),
                           block->masks[m].rule);
        if (j < skipped) v = vf_select(vmask_first(skipped - j), hidden, v);
        if (j + LANES > seen) v = vf_select(vmask_first(seen - j), v, hidden);
        vf_store(scores + j, v);
        peaks = vf_at_least(peaks, v);
    }
    float peak = vf_largest(peaks), carry = weight_of(vf_set(softmax->peaks[row] - peak))[0];
    for (int j = 0; j < count; j += LANES) {
        vf weights = weight_of(vf_load(scores + j) - peak);
        vf_store(scores + j, weights);
        totals += weights;
    }
    softmax->peaks[row] = peak;
    softmax->totals[row] = softmax->totals[row] * carry + vf_sum(totals);
    return carry;
}

static void attend_few(const AttentionBlock *block, float *scratch) {
    const int64_t depth = block->value_depth, padded = (depth + LANES - 1) / LANES * LANES;
    float *scores = scratch, *sums = scratch + FEW_ROWS * ATTENTION_KEYS, carries[FEW_ROWS];
    float *space = widening_space(block, scratch);
    const int passes = (block->rows + ROWS_TOGETHER - 1) / ROWS_TOGETHER;
    const int together = (block->rows + passes - 1) / passes;
    Softmax softmax;
    start_softmax(&softmax, block, block->rows);
    memset(sums, 0, block->rows * padded * sizeof(float));
    for (int64_t key = softmax.first, count; key < softmax.end; key += count) {
        count = least(ATTENTION_KEYS, softmax.end - key);
        const int active = active_masks(block, key, count, softmax.peaks);
        if (active < 0) continue;
        const StoredRows keys = stored_rows(block->keys, block->key_format, block->key_stride,
                                            block->depth, key, count, space);
        for (int row = 0; row < block->rows; row += together)
            score_some(least(block->rows - row, together), &keys, block->queries + row,
                       scores + row * ATTENTION_KEYS);
        for (int row = 0; row < block->rows; row++)
            carries[row] =
                weigh_row(block, row, key, count, active, &softmax, scores + row * ATTENTION_KEYS);
        const StoredRows values = stored_rows(block->values, block->value_format,
                                              block->value_stride, depth, key, count, space);
        for (int row = 0; row < block->rows; row += together)
            mix_some(least(block->rows - row, together), &values, scores + row * ATTENTION_KEYS,
                     carries + row, sums + row * padded, padded);
    }
    for (int row = 0; row < block->rows; row++, sums += padded) {
        float share = 1.0f / softmax.totals[row];
        for (int64_t d = 0; d < depth; d += LANES)
            vf_store_upto(block->outputs[row] + d, vf_load(sums + d) * share, depth - d);
    }
    finish_rows(block, &softmax);
}
