// Also built for: avx512vnni avxvnni
#include "attention_int16.h"

#include "../vec/rounding.h"

#define WORDS_OF_INT16
#include "attention_tile.h"

#define VALUE_PEAK (WIDE_NORM / 8)  // so that a run's 64 values stay within that norm
// Sizes within these limits neither vanish nor overflow when they are multiplied and squared.
#define SMALLEST 0x1p-30f
#define LARGEST 0x1p30f

INLINE float *rounded_queries(const AttentionBlock *block) {
    return (float *)(block->staged + sizeof(Int16Tile));
}

INLINE Int16Run *run_of(const AttentionBlock *block, int64_t key) {
    return (Int16Run *)(block->staged + int16_tile_bytes(block->depth) +
                        key / ATTENTION_KEYS * int16_run_bytes(block->depth, block->value_depth));
}

INLINE float *key_words(Int16Run *run) { return (float *)(run + 1); }

INLINE float *value_words(const AttentionBlock *block, Int16Run *run) {
    return key_words(run) + ATTENTION_KEYS * int16_row_words(block->depth);
}

static void forget(const AttentionBlock *block, int64_t keys) {
    for (int64_t key = 0; key < keys; key += ATTENTION_KEYS)
        run_of(block, key)->key_count = run_of(block, key)->value_count = 0;
}

// Elements `d` on of a row, with zeros beyond the depth.
INLINE vf load_part(FloatRows rows, int row, int64_t d, int64_t depth) {
    if (d >= depth) return vf_zero();
    const float *first = rows.first + row * rows.stride + d * rows.step;
    return rows.step == 1 ? vf_load_upto(first, depth - d)
                          : load_apart(first, rows.step, depth - d);
}

// A norm that is too small to measure only makes scores that are too small to matter.
INLINE vf norms_of(vf squares) {
    return vf_at_least(vf_sqrt(squares), vf_set(SMALLEST * SMALLEST));
}

static int round_queries(const AttentionBlock *block, const float *queries, int vectors) {
    const int64_t width = vectors * LANES, depth = block->depth;
    for (int row = 0; row < width; row += LANES) {
#define QUERY(d) vf_load(queries + (d) * width + row)
        vf squares = vf_zero();
        for (int64_t d = 0; d < depth; d++) squares = vf_fma(QUERY(d), QUERY(d), squares);
        const vf norms = norms_of(squares), gains = NARROW_NORM / norms;
        if (vf_any_outside(norms, 0, LARGEST)) return 0;
        vf_store(((Int16Tile *)block->staged)->query_scales + row, norms * (1 / NARROW_NORM));
        for (int64_t d = 0; d < depth; d += 2)
            vi_store(rounded_queries(block) + d / 2 * width + row,
                     vi_pair_lanes(vf_to_int(QUERY(d) * gains),
                                   d + 1 < depth ? vf_to_int(QUERY(d + 1) * gains) : vi_set(0)));
    }
    return 1;
}

// These two return the run's new count.
static int round_keys(FloatRows keys, int count, int64_t depth, Int16Run *run) {
    for (int first = 0; first < count; first += LANES) {
        vf squares[LANES];
        for (int i = 0; i < LANES; i++) {
            vf sum = vf_zero();
            for (int64_t d = 0; d < depth && first + i < count; d += LANES) {
                const vf x = load_part(keys, first + i, d, depth);
                sum = vf_fma(x, x, sum);
            }
            squares[i] = sum;
        }
        const vf norms = norms_of(vf_sum_each(squares)), gains = NARROW_NORM / norms;
        if (vf_any_outside(norms, 0, LARGEST)) return -1;
        vf_store(run->key_scales + first, norms * (1 / NARROW_NORM));
        for (int key = first; key < least(first + LANES, count); key++)
            for (int64_t d = 0; d < depth; d += 2 * LANES) {
                const vf gain = vf_set(gains[key - first]);
                vi_store(key_words(run) + key * int16_row_words(depth) + d / 2,
                         vf_round_to_halves(load_part(keys, key, d, depth),
                                            load_part(keys, key, d + LANES, depth), gain));
            }
    }
    return count;
}

static int round_values(FloatRows values, int count, int64_t depth, Int16Run *run, float *words) {
    for (int first = 0; first < count; first += LANES) {
        vf lane_peaks[LANES];
        for (int i = 0; i < LANES; i++) {
            vf peak = vf_zero();
            for (int64_t d = 0; d < depth && first + i < count; d += LANES)
                peak = vf_peak(peak, load_part(values, first + i, d, depth));
            lane_peaks[i] = peak;
        }
        const vf peaks = vf_peak_each(lane_peaks);
        const vf divisors = vf_select(vf_equal(peaks, vf_zero()), vf_set(1), peaks);
        const vf gains = VALUE_PEAK / divisors;
        if (vf_any_outside(divisors, SMALLEST, LARGEST)) return -1;
        vf_store(run->value_scales + first, peaks);
        for (int key = first; key < least(first + LANES, count); key += 2)
            for (int64_t d = 0; d < depth; d += LANES) {
                const vf even = load_part(values, key, d, depth) * gains[key - first];
                const vf odd = key + 1 < count
                                   ? load_part(values, key + 1, d, depth) * gains[key + 1 - first]
                                   : vf_zero();
                vi_store(words + key / 2 * int16_pair_words(depth) + d,
                         vi_pair_lanes(vf_to_int(even), vf_to_int(odd)));
            }
    }
    return count;
}

static int score(const AttentionBlock *block, int64_t key, int count, int vectors, float *scores,
                 float *scratch, Fetcher *fetcher) {
    Int16Run *run = run_of(block, key);
    if (run->key_count >= 0 && run->key_count < count)
        run->key_count = round_keys(key_rows(block, key, count, scratch), count, block->depth, run);
    if (run->key_count < 0) return 0;
    const Rescaling rescaling = {NULL, ((Int16Tile *)block->staged)->query_scales, run->key_scales};
    multiply(vectors, count, scores, key_words(run), int16_row_words(block->depth), 1,
             rounded_queries(block), (block->depth + 1) / 2, rescaling, fetcher);
    return 1;
}

INLINE void round_weights(const int vectors, const float *weights, int count,
                          const float *value_scales, int32_t *words, float *scales) {
#define EACH_VECTOR UNROLLED_FOR (int v = 0; v < vectors; v++)
#define WEIGHT(key) (vf_load(weights + ((key) * vectors + v) * LANES) * value_scales[key])
    vf squares[TILE_VECTORS], gains[TILE_VECTORS];
    EACH_VECTOR squares[v] = vf_zero();
    for (int key = 0; key < count; key++) EACH_VECTOR {
            const vf weight = WEIGHT(key);
            squares[v] = vf_fma(weight, weight, squares[v]);
        }
    EACH_VECTOR {
        const vf norms = norms_of(squares[v]);
        gains[v] = NARROW_NORM / norms;
        vf_store(scales + v * LANES, norms * (1 / (NARROW_NORM * VALUE_PEAK)));
    }
    int key = 0;
    for (; key + 1 < count; key += 2, words += vectors * LANES)
        EACH_VECTOR vi_store(words + v * LANES,
                             vf_round_to_pairs(WEIGHT(key), WEIGHT(key + 1), gains[v]));
    if (key < count)
        EACH_VECTOR vi_store(words + v * LANES,
                             vf_round_to_pairs(WEIGHT(key), vf_zero(), gains[v]));
}

static int mix(const AttentionBlock *block, int64_t key, int count, int vectors, float *weights,
               float *sums, const float *carry, float *scratch, Fetcher *fetcher) {
    Int16Run *run = run_of(block, key);
    const int64_t depth = block->value_depth;
    if (run->value_count >= 0 && run->value_count < count)
        run->value_count = round_values(value_rows(block, key, count, scratch), count, depth, run,
                                        value_words(block, run));
    if (run->value_count < 0) return 0;
    int32_t *words = ((Int16Tile *)block->staged)->weights;
    float scales[ATTENTION_ROWS];
    FOR_WIDTH(round_weights, vectors, weights, count, run->value_scales, words, scales);
    multiply(vectors, depth, sums, value_words(block, run), 1, int16_pair_words(depth),
             (const float *)words, (count + 1) / 2, (Rescaling){carry, scales, NULL}, fetcher);
    return 1;
}

const TileProducts TARGETED(attention_int16) = {forget, round_queries, score, mix};
