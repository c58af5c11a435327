// What both attention kernels do to scores: caps, masks and exponentials.
#pragma once
#include <float.h>

#include "attention.h"
#include "vec/functions.h"

// Once a row has a score above SEEN_SCORE, a key masked by HIDING_TERM or less weighs nothing.
#define HIDING_TERM -1e30f
#define SEEN_SCORE -1e20f

#define OUTLINE static __attribute__((noinline, unused))

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

// exp(x) for x <= 0: cheaper than vf_exp, which must also be accurate where weights are tiny.
INLINE vf weight_of(vf x) {
    vf power = x * 1.44269504f;
#if LANES == 16
    vf fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
    power = vf_at_least(power, vf_set(-127.0f));
    vf whole = vf_floor(power), fraction = power - whole;
#endif
    vf p = vf_fma(vf_set(1.86713007e-3f), fraction, vf_set(9.01703032e-3f));
    p = vf_fma(p, fraction, vf_set(5.57999131e-2f));
    p = vf_fma(p, fraction, vf_set(2.40164450e-1f));
    p = vf_fma(p, fraction, vf_set(6.93151312e-1f));
    p = vf_fma(p, fraction, vf_set(1.0f));
#if LANES == 16
    return _mm512_scalef_ps(p, power);
#else
    // Adding 2^23 leaves the biased exponent in the lowest bits.
    return p * (vf)((vi)(whole + (0x1p23f + 127)) << 23);
#endif
}

OUTLINE void cap_scores(float *scores, int64_t count, float cap) {
    for (int64_t i = 0; i < count; i += LANES)
        vf_store(scores + i, vf_tanh(vf_load(scores + i) / cap) * cap);
}

OUTLINE vf load_apart(const float *p, int64_t step, int64_t left) {
    vf v = vf_zero();
    for (int i = 0; i < least(left, LANES); i++) v[i] = p[i * step];
    return v;
}

OUTLINE void store_apart(float *p, int64_t step, vf v, int64_t left) {
    for (int i = 0; i < least(left, LANES); i++) p[i * step] = v[i];
}

INLINE vf load_flags(const uint8_t *p) {
#if LANES == 16
    return vf_from_int((vi)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)p)));
#elif LANES == 8
    return vf_from_int((vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)p)));
#else
    return vf_from_int((vi){p[0], p[1], p[2], p[3]});
#endif
}

OUTLINE vf load_some_flags(const uint8_t *p, int64_t step, int64_t left) {
#if LANES == 16
    if (step == 1) {
        __m128i flags = _mm_maskz_loadu_epi8((1u << least(left, LANES)) - 1, p);
        return vf_from_int((vi)_mm512_cvtepu8_epi32(flags));
    }
#endif
    uint8_t flags[LANES] = {0};
    for (int i = 0; i < least(left, LANES); i++) flags[i] = p[i * step];
    return load_flags(flags);
}

INLINE float mask_entry(const AttentionMask *mask, int row, int64_t key) {
    if (mask->rule.is_boolean) return ((const uint8_t *)mask->rows[row])[key * mask->step];
    return ((const float *)mask->rows[row])[key * mask->step];
}

INLINE vf mask_entries(const AttentionMask *mask, int row, int64_t key, int64_t left) {
    const int64_t step = mask->step;
    if (mask->rule.is_boolean) {
        const uint8_t *flags = (const uint8_t *)mask->rows[row] + key * step;
        return step == 1 && left >= LANES ? load_flags(flags) : load_some_flags(flags, step, left);
    }
    const float *terms = (const float *)mask->rows[row] + key * step;
    return step == 1 ? vf_load_upto(terms, left) : load_apart(terms, step, left);
}

INLINE vf masked(vf scores, vf entries, MaskRule rule) {
    if (!rule.is_boolean) return scores + entries;
    vf hidden = rule.replaces ? vf_set(rule.fill) : scores + rule.fill;
    vmask is_false = vf_equal(entries, vf_zero());
    return rule.keeps ? vf_select(is_false, hidden, scores) : vf_select(is_false, scores, hidden);
}

enum { CHANGES_SOME = 1, SHOWS_SOME = 2, MIXED = CHANGES_SOME | SHOWS_SOME };

INLINE int survey_row(const AttentionMask *mask, int row, int64_t key, int count) {
    if (mask->step == 0) count = 1;
    else if (mask->step != 1) return MIXED;
    key *= mask->step;
    if (mask->rule.is_boolean) {
        const uint8_t *flags = (const uint8_t *)mask->rows[row] + key;
        uint64_t set = 0, unset = 0, word;
        int i = 0;
        for (; i + 8 <= count; i += 8) {
            memcpy(&word, flags + i, 8);
            set |= word, unset |= word ^ 0x0101010101010101;
        }
        for (; i < count; i++) set |= flags[i], unset |= flags[i] ^ 1;
        int hides = (mask->rule.keeps ? unset : set) != 0;
        int shows = (mask->rule.keeps ? set : unset) != 0 || !(mask->rule.fill <= HIDING_TERM);
        return hides * CHANGES_SOME | shows * SHOWS_SOME;
    }
    const float *terms = (const float *)mask->rows[row] + key;
    vf sizes = vf_zero(), largest = vf_set(-INFINITY);
    for (int i = 0; i < count; i += LANES) {
        vf v = vf_load_upto(terms + i, count - i);
        sizes += vf_abs(v);
        largest = vf_max(largest, vf_select(vmask_first(count - i), v, largest));
    }
    vf one = vf_set(1.0f), zero = vf_zero();
    vf changes = vf_select(vf_equal(sizes, zero), zero, one);
    vf shows = vf_select(vf_less_equal(largest, vf_set(HIDING_TERM)), zero, one);
    return vmask_any(vf_equal(changes, one)) * CHANGES_SOME |
           vmask_any(vf_equal(shows, one)) * SHOWS_SOME;
}

// One bit for each mask that changes a score of these keys, or -1 if the keys can be skipped.
static inline int active_masks(const AttentionBlock *block, int64_t key, int count,
                               const float *peaks) {
    int active = 0, hidden = 0;
    for (int m = 0; m < block->mask_count; m++) {
        const AttentionMask *mask = &block->masks[m];
        int found = survey_row(mask, 0, key, count);
        for (int row = block->rows - 1; row > 0 && found != MIXED; row--)
            if (mask->rows[row] != mask->rows[row - 1]) found |= survey_row(mask, row, key, count);
        if (found & CHANGES_SOME) {
            active |= 1 << m;
            hidden = !(found & SHOWS_SOME) || (hidden && !mask->rule.replaces);
        }
    }
    for (int row = 0; hidden && row < block->rows; row++) hidden = peaks[row] > SEEN_SCORE;
    return hidden ? -1 : active;
}

// The running softmax of each row, and the keys that any row sees.
typedef struct {
    float peaks[ATTENTION_ROWS], totals[ATTENTION_ROWS];
    int64_t first, end;
} Softmax;

// Peaks start finite, so that a hidden key never gives infinity minus infinity.
INLINE void start_softmax(Softmax *softmax, const AttentionBlock *block, int padded_rows) {
    softmax->first = INT64_MAX, softmax->end = 0;
    for (int row = 0; row < block->rows; row++) {
        int has_sink = block->sinks[row] != -INFINITY;
        softmax->peaks[row] = has_sink ? block->sinks[row] : -FLT_MAX;
        softmax->totals[row] = has_sink;
        softmax->first = least(softmax->first, block->first[row]);
        softmax->end = most(softmax->end, block->end[row]);
    }
    for (int row = block->rows; row < padded_rows; row++)
        softmax->peaks[row] = softmax->totals[row] = 0;
}

INLINE int is_zeroed(const AttentionBlock *block, float total) {
    if (total > 0) return 0;
    return total == 0 ? block->zeroed_rows != ZERO_NO_ROWS : block->zeroed_rows == ZERO_NAN_ROWS;
}

static inline void finish_rows(const AttentionBlock *block, const Softmax *softmax) {
    for (int row = 0; row < block->rows; row++) {
        if (block->softmax)
            block->softmax[row] = (RowSoftmax){softmax->peaks[row], softmax->totals[row]};
        if (is_zeroed(block, softmax->totals[row]))
            for (int64_t d = 0; d < block->value_depth; d++)
                block->outputs[row][d * block->output_step] = 0;
    }
}
