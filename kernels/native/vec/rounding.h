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

// The lanes of `first` and then those of `second`, as int16.
INLINE vi vi_join_halves(vi first, vi second) {
#if defined(X86) && LANES == 16
    const __m512i order = {0, 2, 4, 6, 1, 3, 5, 7};
    return (vi)_mm512_permutexvar_epi64(order, _mm512_packs_epi32((vbits)first, (vbits)second));
#elif defined(X86)
    return (vi)_mm256_permute4x64_epi64(_mm256_packs_epi32((vbits)first, (vbits)second), 0xD8);
#else
    return (vi)(vh){first[0],  first[1],  first[2],  first[3],
                    second[0], second[1], second[2], second[3]};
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

// Lane i of the result is the sum, or the peak, of the lanes of vector i. The vectors are lost.
INLINE vf vf_sum_each(vf v[LANES]) {
    vf_transpose(v);
    UNROLLED_FOR (int n = LANES / 2; n > 0; n /= 2)
        UNROLLED_FOR (int i = 0; i < n; i++) v[i] += v[i + n];
    return v[0];
}

INLINE vf vf_peak_each(vf v[LANES]) {
    vf_transpose(v);
    UNROLLED_FOR (int n = LANES / 2; n > 0; n /= 2)
        UNROLLED_FOR (int i = 0; i < n; i++) v[i] = vf_peak(v[i], v[i + n]);
    return v[0];
}

// Whether any lane lies outside the range, or is NaN.
INLINE int vf_any_outside(vf x, float low, float high) {
    const vmask inside = vf_equal(x, vf_clamp(x, vf_set(low), vf_set(high)));
    return vmask_any(vf_equal(vf_select(inside, vf_zero(), vf_set(1)), vf_set(1)));
}
