// Rounds the operands of scaled products: weights at load, and activations on each call.
#pragma once
#include "../vec/permute.h"
#include "../vec/rounding.h"
#include "gemm_frame.h"
#include "scaled_gemm.h"

#define ROTATED_VECTORS (ROTATED / LANES)

#define LARGEST_WEIGHT 0x1p60f
#define TINY 0x1p-100f  // anything smaller may count as zero

// Without a dot product instruction, x86 adds up products of bytes in 16 bits, for SHORT_STEPS
// words at a time. Both operands give up part of their range, so that this cannot saturate.
#if defined(X86) && !HAS_BYTE_DOT
#define SHORT_STEPS 4
#define BYTE_RANGE 80
#else
#define BYTE_RANGE 127
#endif
#define BYTE_ZERO (BYTE_DOT_SIGNED ? 0 : BYTE_RANGE + 1)

// Activations

typedef float StagedRow[LONGEST_BLOCK + ROTATED];

#define TOGETHER 4  // rows that share the bookkeeping of their pieces
#define EACH_ROW UNROLLED_FOR (int r = 0; r < TOGETHER; r++)

// Gathers the pieces of TOGETHER rows, times their factors, and fills up to a multiple of `unit`
// with zeros. The lanes of `squares` add up to the rows' squared norms. The last row stands in for
// any beyond it.
INLINE void stage_rows(const RowBlock *p, int64_t row, StagedRow *staged, vf *squares, int unit) {
    const float *const *entries = p->table, *from[TOGETHER];
    int64_t rows[TOGETHER];
    vf sums[TOGETHER];
    EACH_ROW rows[r] = row + r < p->rows ? row + r : p->rows - 1, sums[r] = vf_zero();
    for (int64_t k = 0, skipped = p->skipped; k < p->length; skipped = 0) {
        int64_t end = p->length, at = 0;
        if (p->table) {
            EACH_ROW from[r] = entries[rows[r]];
            entries += p->rows, at = p->a_offset + skipped;
            end = end < k + p->piece - skipped ? end : k + p->piece - skipped;
        } else {
            EACH_ROW from[r] = p->a + rows[r] * p->a_stride;
        }
#define STAGE(load)                                                  \
    EACH_ROW {                                                       \
        const vf x = load * factors;                                 \
        vf_store(staged[r] + k, x), sums[r] = vf_fma(x, x, sums[r]); \
    }
        for (; k + LANES <= end; k += LANES, at += LANES) {
            const vf factors = vf_load(p->factors + k);
            STAGE(vf_load(from[r] + at))
        }
        if (k < end) {
            const vf factors = vf_load(p->factors + k);
            STAGE(vf_load_n(from[r] + at, (int)(end - k)))
            k = end;
        }
    }
    for (int64_t k = p->length; k < ((p->length + unit - 1) & -unit); k += LANES)
        EACH_ROW vf_store(staged[r] + k, vf_zero());
    EACH_ROW squares[r] = sums[r];
}

// For a block whose squares vanish or overflow. Rewrites it with a norm of 1, and returns the norm
// that it had over HEADROOM. Of a block with infinities, only their signs are kept.
static __attribute__((noinline)) float normalise(float *x, int64_t length) {
    vf peaks[LANES] = {0}, squares = vf_zero();
    for (int64_t k = 0; k < length; k += LANES) peaks[0] = vf_peak(peaks[0], vf_load(x + k));
    const float peak = vf_peak_each(peaks)[0];
    if (!(peak > TINY)) return memset(x, 0, length * sizeof(float)), peak * 0;
    for (int64_t k = 0; k < length; k += LANES) {
        vf v = vf_load(x + k);
        if (peak < INFINITY) v /= peak;
        else
            v = vf_select(vf_less(vf_abs(v), vf_set(INFINITY)), vf_zero(),
                          vf_copysign(vf_set(1), v));
        vf_store(x + k, v), squares = vf_fma(v, v, squares);
    }
    const float norm = sqrtf(vf_sum(squares));
    for (int64_t k = 0; k < length; k += LANES) vf_store(x + k, vf_load(x + k) / norm);
    return peak * (norm / HEADROOM);
}

static int quantise_rows_int16(const RowBlock *block) {
    const RowBlock copy = *block, *p = &copy;  // so that stores cannot alias it
    _Alignas(64) StagedRow staged[LANES];
    int has_infinities = 0;
    for (int64_t row = 0; row < p->rows; row += LANES) {
        const int rows = p->rows - row < LANES ? (int)(p->rows - row) : LANES;
        vf squares[LANES];
        for (int first = 0; first < LANES; first += TOGETHER)
            if (first < rows)
                stage_rows(p, row + first, staged + first, squares + first, 2 * LANES);
            else EACH_ROW squares[first + r] = vf_set(1);
        const vf norms = vf_sqrt(vf_sum_each(squares));
        float gains[LANES], *scales = p->scales + row;
        vf_store(gains, NARROW_NORM / norms);
        vf_store(scales, norms * (1 / (NARROW_NORM * HEADROOM)));
        if (vf_any_outside(norms, 0x1p-45f, 0x1p60f))
            for (int r = 0; r < rows; r++) {
                if (norms[r] >= 0x1p-45f && norms[r] <= 0x1p60f) continue;
                gains[r] = NARROW_NORM, scales[r] = normalise(staged[r], p->length) / NARROW_NORM;
                has_infinities |= scales[r] == INFINITY;
            }
        for (int r = 0; r < rows; r++) {
            int32_t *words = p->words + (row + r) * p->word_stride;
            const vf gain = vf_set(gains[r]);
            for (int64_t k = 0; k < p->length; k += 2 * LANES, words += LANES)
                vi_store(words, vf_round_to_halves(vf_load(staged[r] + k),
                                                   vf_load(staged[r] + k + LANES), gain));
        }
    }
    return has_infinities;
}

// The Hadamard transform of `count` vectors, lane by lane.
INLINE void rotate_across(vf *x, int count) {
    UNROLLED_FOR (int gap = 1; gap < count; gap *= 2)
        UNROLLED_FOR (int i = 0; i < count; i++)
            if (!(i & gap)) {
                const vf sum = x[i] + x[i + gap];
                x[i + gap] = x[i] - x[i + gap], x[i] = sum;
            }
}

INLINE vf rotate_lanes(vf x) {
    const vi lanes = vi_lane_numbers();
    UNROLLED_FOR (int gap = 1; gap < LANES; gap *= 2)
        x = vf_fma(x, vf_from_int(1 - (lanes & gap) * 2 / gap), vf_permute(x, lanes ^ gap));
    return x;
}

// In place. Returns the peak of each lane.
INLINE vf rotate_row(float *staged, int64_t length) {
    vf peaks = vf_zero();
    for (int64_t k = 0; k < length; k += ROTATED) {
        vf x[ROTATED_VECTORS];
        UNROLLED_FOR (int v = 0; v < ROTATED_VECTORS; v++)
            x[v] = rotate_lanes(vf_load(staged + k + v * LANES));
        rotate_across(x, ROTATED_VECTORS);
        UNROLLED_FOR (int v = 0; v < ROTATED_VECTORS; v++)
            vf_store(staged + k + v * LANES, x[v]), peaks = vf_peak(peaks, x[v]);
    }
    return peaks;
}

// A rotation leaves nothing of an infinity's place or sign, so its row's results are NaN.
static int quantise_rows_int8(const RowBlock *block) {
    const RowBlock copy = *block, *p = &copy;
    const QuantRange bytes = {.high = 255, .flip = BYTE_DOT_SIGNED ? 0x80 : 0};
    const int64_t padded = 4 * scaled_words(p->length, 8);
    _Alignas(64) StagedRow staged[LANES];
    for (int64_t row = 0; row < p->rows; row += LANES) {
        const int rows = p->rows - row < LANES ? (int)(p->rows - row) : LANES;
        vf lane_peaks[LANES], unused[TOGETHER];
        for (int r = 0; r < rows; r += TOGETHER)
            stage_rows(p, row + r, staged + r, unused, ROTATED);
        for (int r = 0; r < LANES; r++)
            lane_peaks[r] = r < rows ? rotate_row(staged[r], padded) : vf_zero();
        const vf peaks = vf_at_least(vf_peak_each(lane_peaks), vf_set(TINY));
        float gains[LANES];
        vf_store(gains, BYTE_RANGE / peaks);
        vf_store(p->scales + row,
                 vf_fma(peaks, vf_set(1 / (BYTE_RANGE * HEADROOM)), peaks - peaks));
        for (int r = 0; r < rows; r++) {
            uint8_t *to = (uint8_t *)(p->words + (row + r) * p->word_stride);
            for (int64_t k = 0; k < padded; k += STRIP) {
                vf x[STRIP_VECTORS];
                UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++)
                    x[v] = vf_fma(vf_load(staged[r] + k + v * LANES), vf_set(gains[r]),
                                  vf_set(BYTE_RANGE + 1));
                store_bounded(to + k, x, bytes, STRIP, 1);
            }
        }
    }
    return 0;
}

// Weights. The functions that take a `column` work on the vector of columns that starts there.

INLINE float *weights_at(const FloatPanel *p, int64_t k, int column) {
    return p->values + k * p->width + column;
}

INLINE vf column_peaks(const FloatPanel *p, int column, int64_t depth) {
    vf peaks = vf_zero();
    for (int64_t k = 0; k < depth; k++) peaks = vf_peak(peaks, vf_load(weights_at(p, k, column)));
    return vf_at_least(peaks, vf_set(TINY));
}

static int add_energies(const FloatPanel *p, float *energies) {
    vf shares[MAX_VECTORS];
    for (int v = 0; v * LANES < p->width; v++) {
        const vf peaks = column_peaks(p, v * LANES, p->depth);
        if (vf_any_outside(peaks, 0, LARGEST_WEIGHT)) return 0;
        shares[v] = 1 / peaks;
    }
    for (int64_t k = 0; k < p->depth; k++) {
        vf squares = vf_zero();
        for (int v = 0; v * LANES < p->width; v++) {
            const vf x = vf_load(weights_at(p, k, v * LANES)) * shares[v];
            squares = vf_fma(x, x, squares);
        }
        energies[k] += vf_sum(squares);
    }
    return 1;
}

// Also fills the depth up to `padded` with zeros.
static void divide_rows(const FloatPanel *p, const float *divisors, int64_t padded) {
    for (int64_t k = 0; k < padded; k++)
        for (float *x = weights_at(p, k, 0); x < weights_at(p, k + 1, 0); x += LANES)
            vf_store(x, k < p->depth ? vf_load(x) * (1 / divisors[k]) : vf_zero());
}

// Only zero becomes zero, so that an infinity times a weight gives what it does in floats.
INLINE vi round_keeping_sign(vf weight, vf gain) {
    const vf size = vf_at_least(vf_abs(weight * gain), vf_set(1));
    return vf_to_int(vf_select(vf_equal(weight, vf_zero()), weight, vf_copysign(size, weight)));
}

static void quantise_weights_int16(const FloatPanel *p, const float *divisors, int32_t *words,
                                   float *column_scales) {
    const int64_t depth = 2 * scaled_words(p->depth, 16);
    divide_rows(p, divisors, depth);
    for (int column = 0; column < p->width; column += LANES) {
        const vf peaks = column_peaks(p, column, depth), shares = 1 / peaks;
        vf most_squares = vf_set(1);
        for (int64_t start = 0; start < depth; start += p->block) {
            vf squares = vf_zero();
            for (int64_t k = start; k < start + p->block && k < depth; k++) {
                const vf x = vf_load(weights_at(p, k, column)) * shares;
                squares = vf_fma(x, x, squares);
            }
            most_squares = vf_at_least(most_squares, squares);
        }
        const vf gain =
            vf_at_most(WIDE_NORM / vf_sqrt(most_squares), vf_set(INT16_MAX - 1)) * shares;
        vf_store(column_scales + column, HEADROOM / gain);
        for (int64_t k = 0; k < depth; k += 2)
            vi_store(
                words + k / 2 * p->width + column,
                vi_pair_lanes(round_keeping_sign(vf_load(weights_at(p, k, column)), gain),
                              round_keeping_sign(vf_load(weights_at(p, k + 1, column)), gain)));
    }
}

// Six stages of the Hadamard transform, as two rounds over eight rows at a time.
static void rotate_columns(const FloatPanel *p, int column, int64_t depth) {
    for (int64_t start = 0; start < depth; start += ROTATED)
        for (int gap = 1; gap < ROTATED; gap *= 8)
            for (int i = 0; i < 8; i++) {
                const int64_t first = start + i * (8 / gap);
                vf x[8];
                UNROLLED_FOR (int j = 0; j < 8; j++)
                    x[j] = vf_load(weights_at(p, first + j * gap, column));
                rotate_across(x, 8);
                UNROLLED_FOR (int j = 0; j < 8; j++)
                    vf_store(weights_at(p, first + j * gap, column), x[j]);
            }
}

static vf byte_gains(const FloatPanel *p, int column, int64_t depth) {
    vf gains = INT8_MAX / column_peaks(p, column, depth);
#ifdef SHORT_STEPS
    // Each half of a word has a 16-bit sum of its own. Rounding adds up to a half to each weight.
    const float limit = INT16_MAX / (2 * BYTE_RANGE + 1) - SHORT_STEPS;
    for (int64_t k = 0; k < depth; k += 4 * SHORT_STEPS)
        for (int half = 0; half < 4; half += 2) {
            vf sum = vf_zero(), sizes = vf_set(TINY);
            UNROLLED_FOR (int i = 0; i < 2 * SHORT_STEPS; i++) {
                const vf x = vf_load(weights_at(p, k + half + i / 2 * 4 + i % 2, column));
                sum += x, sizes += vf_abs(x);
            }
            gains =
                vf_at_most(gains, 2 * limit / (sizes + vf_abs(sum)));  // those of the heavier sign
        }
#endif
    return gains;
}

static void quantise_weights_int8(const FloatPanel *p, const float *divisors, int32_t *words,
                                  float *column_scales) {
    const int64_t depth = 4 * scaled_words(p->depth, 8);
    divide_rows(p, divisors, depth);
    for (int column = 0; column < p->width; column += LANES) {
        rotate_columns(p, column, depth);
        const vf gain = byte_gains(p, column, depth);
        int32_t *to = words + column;
        vf_store(column_scales + column, HEADROOM / gain);
        for (int64_t start = 0; start < depth; start += p->block) {
            int32_t *first = to;
            vi sum = vi_set(0);
            for (int64_t k = start; k < start + p->block && k < depth; k += 4) {
                vu word = {0};
                UNROLLED_FOR (int i = 0; i < 4; i++) {
                    const vi x = vf_to_int(vf_load(weights_at(p, k + i, column)) * gain);
                    sum += x, word |= ((vu)x & 0xFF) << 8 * i;
                }
                vi_store(to += p->width, (vi)word);
            }
            vi_store(first, sum * -BYTE_ZERO), to += p->width;
        }
    }
}
