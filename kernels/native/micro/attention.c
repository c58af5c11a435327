#include "attention_int16.h"
#include "attention_tile.h"

// Many rows. Everything is held transposed, a query to a lane: keys and values are then read in
// place, an element at a time, and the softmax needs no sums across lanes.

// Turns scores into weights relative to the new peaks; `carry` rescales what was summed before.
INLINE void weigh(const int vectors, float *scores, int count, Softmax *softmax, float *carry) {
    vf peaks[TILE_VECTORS], totals[TILE_VECTORS];
    UNROLLED_FOR (int v = 0; v < vectors; v++) peaks[v] = vf_load(softmax->peaks + v * LANES);
    for (int key = 0; key < count; key++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            peaks[v] = vf_at_least(peaks[v], vf_load(scores + (key * vectors + v) * LANES));
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        vf_store(carry + v * LANES, weight_of(vf_load(softmax->peaks + v * LANES) - peaks[v]));
        vf_store(softmax->peaks + v * LANES, peaks[v]);
        totals[v] = vf_zero();
    }
    for (int key = 0; key < count; key++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            float *p = scores + (key * vectors + v) * LANES;
            vf weights = weight_of(vf_load(p) - peaks[v]);
            vf_store(p, weights);
            totals[v] += weights;
        }
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        float *total = softmax->totals + v * LANES;
        vf_store(total, vf_fma(vf_load(total), vf_load(carry + v * LANES), totals[v]));
    }
}

static void pack_queries(const AttentionBlock *block, float *restrict packed, int width) {
    const int64_t depth = block->depth, step = block->query_step;
    for (int row = 0; row < width; row += LANES) {
        const float *queries[LANES];
        for (int i = 0; i < LANES; i++)
            queries[i] = block->queries[least(row + i, block->rows - 1)];
        for (int64_t d = 0; d < depth; d += LANES) {
            vf square[LANES];
            if (step == 1) {
                const int count = least(LANES, depth - d);
                UNROLLED_FOR (int i = 0; i < LANES; i++)
                    square[i] = vf_load_n(queries[i] + d, count);
            } else {
                UNROLLED_FOR (int i = 0; i < LANES; i++)
                    square[i] = load_apart(queries[i] + d * step, step, depth - d);
            }
            vf_transpose(square);
            UNROLLED_FOR (int i = 0; i < LANES; i++)
                vf_store(packed + (d + i) * width + row, square[i] * block->scale);
        }
    }
}

static void mask_tile(const AttentionMask *mask, int rows, float *scores, int width, int64_t key,
                      int count) {
    const MaskRule rule = mask->rule;
    int is_one_row = 1;
    for (int row = 1; row < rows; row++) is_one_row &= mask->rows[row] == mask->rows[0];
    if (is_one_row) {
        for (int j = 0; j < count; j++) {
            float entry = mask_entry(mask, 0, key + j);
            if (entry == (rule.is_boolean && rule.keeps)) continue;
            for (float *p = scores + j * width; p < scores + (j + 1) * width; p += LANES)
                vf_store(p, masked(vf_load(p), vf_set(entry), rule));
        }
        return;
    }
    for (int row = 0; row < width; row += LANES)
        for (int j = 0; j < count; j += LANES) {
            vf square[LANES];
            const void *const *sources = mask->rows + row;
            const int last = least(LANES, rows - row) - 1;
            const int is_whole = mask->step == 1 && j + LANES <= count;
            if (is_whole && rule.is_boolean) {
                UNROLLED_FOR (int i = 0; i < LANES; i++)
                    square[i] = load_flags((const uint8_t *)sources[least(i, last)] + key + j);
            } else if (is_whole) {
                UNROLLED_FOR (int i = 0; i < LANES; i++)
                    square[i] = vf_load((const float *)sources[least(i, last)] + key + j);
            } else {
                UNROLLED_FOR (int i = 0; i < LANES; i++)
                    square[i] =
                        i > last ? vf_zero() : mask_entries(mask, row + i, key + j, count - j);
            }
            vf_transpose(square);
            float *p = scores + j * width + row;
            UNROLLED_FOR (int i = 0; i < LANES; i++, p += width)
                if (j + i < count) vf_store(p, masked(vf_load(p), square[i], rule));
        }
}

static void hide_out_of_range(const AttentionBlock *block, float *scores, int width, int64_t key,
                              int count) {
    int is_cut = 0;
    for (int row = 0; row < block->rows; row++)
        is_cut |= (block->first[row] > key) | (block->end[row] < key + count);
    if (!is_cut) return;
    float first[ATTENTION_ROWS] = {0}, end[ATTENTION_ROWS] = {0};
    for (int row = 0; row < block->rows; row++)
        first[row] = block->first[row] - key, end[row] = block->end[row] - key;
    for (int j = 0; j < count; j++)
        for (int row = 0; row < width; row += LANES, scores += LANES) {
            vf position = vf_set(j), hidden = vf_set(-INFINITY);
            vf seen = vf_select(vf_less(position, vf_load(end + row)), vf_load(scores), hidden);
            vf_store(scores, vf_select(vf_less(position, vf_load(first + row)), hidden, seen));
        }
}

static void finish_rows(const AttentionBlock *block, const Softmax *softmax) {
    for (int row = 0; row < block->rows; row++) {
        if (block->softmax)
            block->softmax[row] = (RowSoftmax){softmax->peaks[row], softmax->totals[row]};
        if (is_zeroed(block, softmax->totals[row]))
            for (int64_t d = 0; d < block->value_depth; d++)
                block->outputs[row][d * block->output_step] = 0;
    }
}

// `sums` has whole squares: what lies beyond the last row is read, but never stored.
static void unpack_outputs(const AttentionBlock *block, const float *sums, int width,
                           const float *totals) {
    const int64_t depth = block->value_depth, step = block->output_step;
    for (int row = 0; row < width; row += LANES) {
        const vf shares = 1.0f / vf_load(totals + row);
        const int rows = block->rows - row;
        float *const *outputs = block->outputs + row;
        for (int64_t d = 0; d < depth; d += LANES) {
            vf square[LANES];
            UNROLLED_FOR (int i = 0; i < LANES; i++)
                square[i] = vf_load(sums + (d + i) * width + row) * shares;
            vf_transpose(square);
            if (step == 1 && d + LANES <= depth) {
                UNROLLED_FOR (int i = 0; i < LANES; i++)
                    if (i < rows) vf_store(outputs[i] + d, square[i]);
            } else if (step == 1) {
                UNROLLED_FOR (int i = 0; i < LANES; i++)
                    if (i < rows) vf_store_n(outputs[i] + d, square[i], depth - d);
            } else {
                UNROLLED_FOR (int i = 0; i < LANES; i++)
                    if (i < rows) store_apart(outputs[i] + d * step, step, square[i], depth - d);
            }
        }
    }
}

static void attend_tile(const AttentionBlock *block, float *scratch) {
    const int vectors = (block->rows + LANES - 1) / LANES, width = vectors * LANES;
    float *scores = scratch, *sums = scores + ATTENTION_KEYS * width;
    float *queries = sums + block->value_depth * width, carry[ATTENTION_ROWS];
    int has_sums = 0;
    Fetcher fetcher = {block->upcoming, block->upcoming + block->upcoming_count, 0, 0};
    Softmax softmax;
    start_softmax(&softmax, block, width);
    pack_queries(block, queries, width);
    const Int16AttentionOps *int16 = block->int16;
    if (int16 && !int16->round_queries(block, queries, vectors)) int16 = NULL;
    if (int16) softmax.first -= softmax.first % ATTENTION_KEYS;
    for (int64_t key = softmax.first, count; key < softmax.end; key += count) {
        count = least(ATTENTION_KEYS, softmax.end - key);
        int active = active_masks(block, key, count, softmax.peaks);
        if (active < 0) continue;
        if (!int16 || !int16->score(block, key, count, vectors, scores, scratch, &fetcher)) {
            const FloatRows keys = key_rows(block, key, count, scratch);
            multiply(vectors, count, scores, keys.first, keys.stride, keys.step, queries,
                     block->depth, (Rescaling){NULL}, &fetcher);
        }
        if (block->softcap) cap_scores(scores, count * width, block->softcap);
        for (int m = 0; m < block->mask_count; m++)
            if (active >> m & 1)
                mask_tile(&block->masks[m], block->rows, scores, width, key, count);
        hide_out_of_range(block, scores, width, key, count);
        FOR_WIDTH(weigh, vectors, scores, count, &softmax, carry);
        const float *carried = has_sums ? carry : NULL;
        if (!int16 ||
            !int16->mix(block, key, count, vectors, scores, sums, carried, scratch, &fetcher)) {
            const FloatRows values = value_rows(block, key, count, scratch);
            multiply(vectors, block->value_depth, sums, values.first, values.step, values.stride,
                     scores, count, (Rescaling){carried}, &fetcher);
        }
        has_sums = 1;
    }
    if (!has_sums) memset(sums, 0, block->value_depth * width * sizeof(float));
    unpack_outputs(block, sums, width, softmax.totals);
    finish_rows(block, &softmax);
}

// Few rows. Vectors lie along the heads, and each row in turn visits a block of keys and values
// while that is in the first cache.

enum { FEW_ROWS = LANES == 16 ? 8 : LANES - 2 };

#if LANES == 16
#define EVERY_OTHER(i)                                                                             \
    i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14, i + 16, i + 18, i + 20, i + 22, i + 24, \
        i + 26, i + 28, i + 30
#elif LANES == 8
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14
#else
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6
#endif
#ifdef __clang__
#define ALTERNATE(a, b, i) __builtin_shufflevector(a, b, EVERY_OTHER(i))
#else
#define ALTERNATE(a, b, i) __builtin_shuffle(a, b, (vi){EVERY_OTHER(i)})
#endif

// Lane i of the result is the sum of the lanes of vector i.
INLINE vf sum_each(vf v[LANES]) {
    UNROLLED_FOR (int n = LANES / 2; n > 0; n /= 2)
        UNROLLED_FOR (int i = 0; i < n; i++)
            v[i] = ALTERNATE(v[2 * i], v[2 * i + 1], 0) + ALTERNATE(v[2 * i], v[2 * i + 1], 1);
    return v[0];
}

INLINE vf dot_keys(const float *query, const float *keys, int64_t stride, int64_t depth,
                   const int count) {
    vf sums[LANES];
    int64_t d = 0;
    UNROLLED_FOR (int i = 0; i < LANES; i++) sums[i] = vf_zero();
    for (; d + LANES <= depth; d += LANES) {
        vf part = vf_load(query + d);
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            if (i < count) sums[i] = vf_fma(part, vf_load(keys + i * stride + d), sums[i]);
    }
    if (d < depth) {
        vf part = vf_load_n(query + d, depth - d);
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            if (i < count)
                sums[i] = vf_fma(part, vf_load_n(keys + i * stride + d, depth - d), sums[i]);
    }
    return sum_each(sums);
}

// sums = sums * carry + weights values, over `vectors` vectors of which the last has `last` lanes.
INLINE void add_values(const int vectors, const int last, float *sums, float carry,
                       const float *weights, const float *values, int64_t stride, int count) {
#define VALUE(j, v) vf_load_upto(values + (j) * stride + v * LANES, v + 1 < vectors ? LANES : last)
    vf even[4], odd[4];
    int j = 0;
    UNROLLED_FOR (int v = 0; v < vectors; v++) even[v] = odd[v] = vf_zero();
    for (; j + 2 <= count; j += 2)
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            even[v] = vf_fma(vf_set(weights[j]), VALUE(j, v), even[v]);
            odd[v] = vf_fma(vf_set(weights[j + 1]), VALUE(j + 1, v), odd[v]);
        }
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        if (j < count) even[v] = vf_fma(vf_set(weights[j]), VALUE(j, v), even[v]);
        float *sum = sums + v * LANES;
        vf_store(sum, vf_fma(vf_load(sum), vf_set(carry), even[v] + odd[v]));
    }
#undef VALUE
}

// Each row fetches its share of what the next block will read, so that memory is never idle.
// The addresses may lie beyond the last key, so they are computed as integers.
INLINE void fetch_ahead(const AttentionBlock *block, int row, int64_t key) {
    const int key_size = stored_size(block->key_format), size = stored_size(block->value_format);
    const int64_t bytes = most(block->depth * key_size, block->value_depth * size);
    for (int64_t at = key + row; at < key + LANES; at += block->rows) {
        const uintptr_t keys = (uintptr_t)block->keys + at * block->key_stride * key_size;
        const uintptr_t values = (uintptr_t)block->values + at * block->value_stride * size;
        for (int64_t i = 0; i < bytes; i += LINE_FLOATS * sizeof(float)) {
            __builtin_prefetch((const void *)(keys + i));
            __builtin_prefetch((const void *)(values + i));
        }
    }
}

// Writes the weights of `count` keys, and returns the factor for what was summed before them.
static float weigh_row(const AttentionBlock *block, int row, const float *keys, int64_t stride,
                       int64_t key, int count, int active, Softmax *softmax, float *scores) {
    const int64_t depth = block->depth;
    const float *query = block->queries[row];
    for (int j = 0; j < count; j += LANES) {
        const float *some = keys + j * stride;
        if (softmax->end > ATTENTION_KEYS) fetch_ahead(block, row, key + j + ATTENTION_KEYS);
        vf dots = count - j >= LANES ? dot_keys(query, some, stride, depth, LANES)
                                     : dot_keys(query, some, stride, depth, count - j);
        vf_store(scores + j, dots * block->scale);
    }
    if (block->softcap) cap_scores(scores, count, block->softcap);

    vf peaks = vf_set(softmax->peaks[row]), totals = vf_zero();
    for (int j = 0; j < count; j += LANES) {
        vf v = vf_load(scores + j);
        for (int m = 0; m < block->mask_count; m++)
            if (active >> m & 1)
                v = masked(v, mask_entries(&block->masks[m], row, key + j, count - j),
                           block->masks[m].rule);
        v = vf_select(vmask_first(count - j), v, vf_set(-INFINITY));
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

static void sum_row(float *sums, int64_t depth, float carry, const float *weights,
                    const float *values, int64_t stride, int count) {
    int64_t d = 0;
    for (; d + 4 * LANES <= depth; d += 4 * LANES)
        add_values(4, LANES, sums + d, carry, weights, values + d, stride, count);
    for (; d + 2 * LANES <= depth; d += 2 * LANES)
        add_values(2, LANES, sums + d, carry, weights, values + d, stride, count);
    for (; d < depth; d += LANES)
        add_values(1, depth - d, sums + d, carry, weights, values + d, stride, count);
}

static void attend_few(const AttentionBlock *block, float *scratch) {
    const int64_t depth = block->value_depth, padded = (depth + LANES - 1) / LANES * LANES;
    float *scores = scratch, *sums = scratch + FEW_ROWS * ATTENTION_KEYS, carries[FEW_ROWS];
    int64_t skipped[FEW_ROWS], seen[FEW_ROWS];
    Softmax softmax;
    start_softmax(&softmax, block, block->rows);
    memset(sums, 0, block->rows * padded * sizeof(float));
    for (int64_t key = softmax.first, count; key < softmax.end; key += count) {
        count = least(ATTENTION_KEYS, softmax.end - key);
        const int active = active_masks(block, key, count, softmax.peaks);
        if (active < 0) continue;
        const FloatRows keys = key_rows(block, key, count, scratch);
        for (int row = 0; row < block->rows; row++) {
            skipped[row] = most(0, block->first[row] - key);
            seen[row] = least(count, block->end[row] - key) - skipped[row];
            if (seen[row] > 0)
                carries[row] = weigh_row(block, row, keys.first + skipped[row] * keys.stride,
                                         keys.stride, key + skipped[row], seen[row], active,
                                         &softmax, scores + row * ATTENTION_KEYS);
        }
        const FloatRows values = value_rows(block, key, count, scratch);
        for (int row = 0; row < block->rows; row++)
            if (seen[row] > 0)
                sum_row(sums + row * padded, depth, carries[row], scores + row * ATTENTION_KEYS,
                        values.first + skipped[row] * values.stride, values.stride, seen[row]);
    }
    for (int row = 0; row < block->rows; row++, sums += padded) {
        float share = 1.0f / softmax.totals[row];
        for (int64_t d = 0; d < depth; d += LANES)
            vf_store_upto(block->outputs[row] + d, vf_load(sums + d) * share, depth - d);
    }
    finish_rows(block, &softmax);
}

INLINE void rotate_neighbours(float *restrict y, const float *x, const float *cos, const float *sin,
                              int64_t pairs, const int doubled) {
    for (int64_t i = 0; i < pairs; i++) {
        int64_t first = doubled ? 2 * i : i, second = first + doubled;
        y[2 * i] = x[2 * i] * cos[first] - x[2 * i + 1] * sin[first];
        y[2 * i + 1] = x[2 * i + 1] * cos[second] + x[2 * i] * sin[second];
    }
}

static void rotate(float *restrict y, const float *x, const float *cos, const float *sin,
                   int64_t pairs, int doubled, int interleaved) {
    if (interleaved) {
        if (doubled) rotate_neighbours(y, x, cos, sin, pairs, 1);
        else rotate_neighbours(y, x, cos, sin, pairs, 0);
        return;
    }
    const int64_t second = doubled ? pairs : 0;
    for (int64_t i = 0; i < pairs; i += LANES) {
#define AT(p) vf_load_upto(p + i, pairs - i)
        vf a = AT(x), b = AT(x + pairs);
        vf_store_upto(y + i, a * AT(cos) - b * AT(sin), pairs - i);
        vf_store_upto(y + pairs + i, b * AT(cos + second) + a * AT(sin + second), pairs - i);
#undef AT
    }
}

const AttentionOps TARGETED(attention) = {
    LANES, TILE_VECTORS * LANES, FEW_ROWS, attend_tile, attend_few, rotate,
};
