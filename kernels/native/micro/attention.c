#include "attention_few.h"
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
    const TileProducts *products = block->products;
    if (products && !products->take_queries(block, queries, vectors)) products = NULL;
    if (products) softmax.first -= softmax.first % ATTENTION_KEYS;
    for (int64_t key = softmax.first, count; key < softmax.end; key += count) {
        count = least(ATTENTION_KEYS, softmax.end - key);
        int active = active_masks(block, key, count, softmax.peaks);
        if (active < 0) continue;
        if (!products || !products->score(block, key, count, vectors, scores, scratch, &fetcher)) {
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
        if (!products ||
            !products->mix(block, key, count, vectors, scores, sums, carried, scratch, &fetcher)) {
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
