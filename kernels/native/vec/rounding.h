// Rounds floats to the 16-bit integers that `vi_dot_pairs` multiplies, and measures them for that.
#pragma once
#include "integer.h"

// Two vectors of int16 whose L2 norms stay below these have a dot product below 2^31, with room for
// the rounding of 256 values. The first limit keeps each value within int16 as well.
#define NARROW_NORM 32700.0f
#define WIDE_NORM 65400.0f

// Word i holds lane i of each: `low` in its low half.
INLINE vi vi_pair_lanes(vi low, vi high) { return (low & 0xFFFF) | (vi)((vu)high << 16); }

// The same for floats times a gain, rounded. Adding the shifter leaves an integer in the low bits.
INLINE vi vf_round_to_pairs(vf low, vf high, vf gain) {
    const vf shifter = vf_set(0x1.8p23f);
    return vi_pair_lanes((vi)vf_fma(low, gain, shifter), (vi)vf_fma(high, gain, shifter));
}

INLINE vi vi_lane_numbers(void) {
    static const int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vi_load(NUMBERS);
}

// The lanes of `first` and then those of `second`, times a gain, rounded to int16.
INLINE vi vf_round_to_halves(vf first, vf second, vf gain) {
#if defined(X86) && LANES == 16
    const vf shifter = vf_set(0x1.8p23f);
    const vi low_halves = vi_lane_numbers() * 0x40004 + 0x20000;
    return (vi)_mm512_permutex2var_epi16((vbits)vf_fma(first, gain, shifter), (vbits)low_halves,
                                         (vbits)vf_fma(second, gain, shifter));
#else
    const vi a = vf_to_int(first * gain), b = vf_to_int(second * gain);
#if defined(X86)
    return (vi)_mm256_permute4x64_epi64(_mm256_packs_epi32((vbits)a, (vbits)b), 0xD8);
#else
    return (vi)(vh){a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
#endif
#endif
}

// The larger of `peak` and |x|. Compared as integers, NaN counts as the largest of all.
INLINE vf vf_peak(vf peak, vf x) {
    const vi a = (vi)peak, b = (vi)vf_abs(x);
#if defined(X86)
    return (vf)X86(max_epi32)((vbits)a, (vbits)b);
#else
    return vf_select(a < b, (vf)b, peak);
#endif
}

// Lane i of the result combines the lanes of vector i. The vectors are lost.
INLINE vf vf_combine_each(vf v[LANES], int is_peak) {
#if defined(X86) && LANES == 16
    const vbits even = (vbits)(vi_lane_numbers() * 2), odd = (vbits)(vi_lane_numbers() * 2 + 1);
#else
    vf_transpose(v);
#endif
    UNROLLED_FOR (int n = LANES / 2; n > 0; n /= 2)
        UNROLLED_FOR (int i = 0; i < n; i++) {
#if defined(X86) && LANES == 16
            const vf a = _mm512_permutex2var_ps(v[2 * i], even, v[2 * i + 1]);
            const vf b = _mm512_permutex2var_ps(v[2 * i], odd, v[2 * i + 1]);
#else
            const vf a = v[2 * i], b = v[2 * i + 1];
#endif
            v[i] = is_peak ? vf_peak(a, b) : a + b;
        }
    return v[0];
}

INLINE vf vf_sum_each(vf v[LANES]) { return vf_combine_each(v, 0); }
INLINE vf vf_peak_each(vf v[LANES]) { return vf_combine_each(v, 1); }

// Whether any lane lies outside the range, or is NaN.
INLINE int vf_any_outside(vf x, float low, float high) {
    const vmask inside = vf_equal(x, vf_clamp(x, vf_set(low), vf_set(high)));
    return vmask_any(vf_equal(vf_select(inside, vf_zero(), vf_set(1)), vf_set(1)));
}
