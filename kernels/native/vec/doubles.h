// Vectors of float64, as wide as `vf`, and functions over them that are accurate to a few units in
// the last place. NaN gives NaN, and a lane's result does not depend on its neighbours.
#pragma once
#include "vec.h"

enum { DOUBLE_LANES = LANES / 2 };
typedef double vd __attribute__((vector_size(sizeof(vf))));
typedef uint64_t vd_bits __attribute__((vector_size(sizeof(vf))));

// `condition` is a comparison of vectors.
#define vd_select(condition, yes, no) vd_blend((vd_bits)(condition), yes, no)
INLINE vd vd_blend(vd_bits mask, vd yes, vd no) {
    return (vd)((mask & (vd_bits)yes) | (~mask & (vd_bits)no));
}

// vd_at_least and vd_at_most pass on a NaN in x.
#if LANES == 16
INLINE vd vd_fma(vd a, vd b, vd c) { return _mm512_fmadd_pd(a, b, c); }
INLINE vd vd_at_least(vd x, vd low) { return _mm512_max_pd(low, x); }
INLINE vd vd_at_most(vd x, vd high) { return _mm512_min_pd(high, x); }
#define EVERY_OTHER(first) \
    first, 2 + first, 4 + first, 6 + first, 8 + first, 10 + first, 12 + first, 14 + first
#elif LANES == 8
INLINE vd vd_fma(vd a, vd b, vd c) { return _mm256_fmadd_pd(a, b, c); }
INLINE vd vd_at_least(vd x, vd low) { return _mm256_max_pd(low, x); }
INLINE vd vd_at_most(vd x, vd high) { return _mm256_min_pd(high, x); }
#define EVERY_OTHER(first) first, 2 + first, 4 + first, 6 + first
#else
#ifdef TARGET_PORTABLE
INLINE vd vd_fma(vd a, vd b, vd c) { return a * b + c; }
#else
INLINE vd vd_fma(vd a, vd b, vd c) { return (vd)vfmaq_f64(c, a, b); }
#endif
INLINE vd vd_at_least(vd x, vd low) { return vd_select(x < low, low, x); }
INLINE vd vd_at_most(vd x, vd high) { return vd_select(x > high, high, x); }
#define EVERY_OTHER(first) first, 2 + first
#endif

// As numpy's maximum and minimum: NaN if either is.
INLINE vd vd_max(vd a, vd b) { return vd_select(b == b, vd_at_least(a, b), b); }
INLINE vd vd_min(vd a, vd b) { return vd_select(b == b, vd_at_most(a, b), b); }

// Of a and then b.
#ifdef __clang__
INLINE vd vd_even_lanes(vd a, vd b) { return __builtin_shufflevector(a, b, EVERY_OTHER(0)); }
INLINE vd vd_odd_lanes(vd a, vd b) { return __builtin_shufflevector(a, b, EVERY_OTHER(1)); }
#else
INLINE vd vd_even_lanes(vd a, vd b) { return __builtin_shuffle(a, b, (vd_bits){EVERY_OTHER(0)}); }
INLINE vd vd_odd_lanes(vd a, vd b) { return __builtin_shuffle(a, b, (vd_bits){EVERY_OTHER(1)}); }
#endif

INLINE vd vd_set(double x) { return x - (vd){0}; }  // adding would lose the sign of -0

INLINE vd vd_load(const double *p) {
    vd v;
    memcpy(&v, p, sizeof v);
    return v;
}

// `left` values remain: at least one, and maybe more than a vector holds.
INLINE vd vd_load_upto(const double *p, int64_t left) {
    if (left >= DOUBLE_LANES) return vd_load(p);
#if LANES > 4
    return (vd)vf_load_n((const float *)p, 2 * (int)left);
#else
    return (vd){p[0], 0};
#endif
}

INLINE void vd_store_upto(double *p, vd v, int64_t left) {
    if (left >= DOUBLE_LANES) memcpy(p, &v, sizeof v);
#if LANES == 16
    else _mm512_mask_storeu_pd(p, (1u << left) - 1, v);
#else
    else
        UNROLLED_FOR (int i = 0; i < DOUBLE_LANES - 1; i++)
            if (i < left) p[i] = v[i];
#endif
}

INLINE vd vd_abs(vd x) { return (vd)((vd_bits)x & (uint64_t)INT64_MAX); }
INLINE vd vd_copysign(vd size, vd sign) { return vd_blend((vd_bits)vd_set(-0.0), sign, size); }

// Adding it rounds a moderate number to a whole one, which the low bits of the sum then hold.
#define ROUNDER 0x1.8p52

INLINE vd vd_round(vd x) {
    const vd size = vd_abs(x);
    return vd_select(size < 0x1p52, vd_copysign((size + 0x1p52) - 0x1p52, x), x);
}

INLINE vd vd_floor(vd x) {
    const vd nearest = vd_round(x);
    return vd_select(nearest > x, nearest - 1.0, nearest);
}

// The coefficients run from the highest power down.
INLINE vd vd_horner(vd x, const double *coefficients, int count) {
    vd sum = vd_set(coefficients[0]);
    UNROLLED_FOR (int i = 1; i < count; i++) sum = vd_fma(sum, x, vd_set(coefficients[i]));
    return sum;
}

#define SERIES(x, ...) \
    vd_horner(x, (const double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__}) / sizeof(double))

// The first part has so few bits that its product with any exponent is exact.
#define LN_2_HIGH 0x1.62e42fefa2p-1
#define LN_2_LOW 0x1.9ef35793c7673p-41

// For a whole number from -1022 to 1023.
INLINE vd vd_power_of_two(vd n) { return (vd)((vd_bits)(n + (ROUNDER + 1023)) << 52); }

// Splits x into n ln 2 + r, and returns exp(r) - 1.
INLINE vd vd_exp_parts(vd x, vd *n) {
    *n = vd_fma(x, vd_set(1.4426950408889634), vd_set(ROUNDER)) - ROUNDER;
    const vd r = vd_fma(*n, vd_set(-LN_2_LOW), vd_fma(*n, vd_set(-LN_2_HIGH), x));
    const vd rest =
        SERIES(r, 1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880,
               1.0 / 40320, 1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5);
    return vd_fma(rest, r * r, r);
}

// Many processors underflow very slowly, so a result of zero is chosen, not computed.
static inline vd vd_exp(vd x) {
    vd n, rest = vd_exp_parts(vd_select(x < -746.0, (vd){0}, vd_at_most(x, vd_set(710))), &n);
    const vd half = (n * 0.5 + ROUNDER) - ROUNDER;
    return vd_select(x < -746.0, (vd){0},
                     (rest + 1.0) * vd_power_of_two(half) * vd_power_of_two(n - half));
}

static inline vd vd_expm1(vd x) {
    vd n, rest = vd_exp_parts(vd_at_least(vd_at_most(x, vd_set(710)), vd_set(-40)), &n);
    const vd half_power = vd_power_of_two(n - 1.0);
    const vd growth = vd_fma(rest, half_power, half_power - 0.5) * 2.0;
    return vd_select(n == 0.0, vd_copysign(rest, x), growth);
}

INLINE vd vd_tanh(vd x) {
    const vd grown = vd_expm1(vd_at_most(vd_abs(x), vd_set(20)) * 2.0);
    return vd_copysign(grown / (grown + 2.0), x);
}

INLINE vd vd_sigmoid(vd x) { return 1.0 / (1.0 + vd_exp(-x)); }

// Splits x into 2^n m with m near 1, and sums the series of 2 atanh((m - 1) / (m + 1)).
static inline vd vd_log(vd x) {
    const uint64_t one = 0x3FF0000000000000, root_half = 0x3FE6A09E667F3BCD;
    const vd_bits subnormal = (vd_bits)(x < 0x1p-1022);
    const vd_bits bits = (vd_bits)vd_abs(vd_blend(subnormal, x * 0x1p52, x)) + (one - root_half);
    const vd n = (vd)(bits >> 52 | (vd_bits)vd_set(0x1p52)) -
                 vd_blend(subnormal, vd_set(0x1p52 + 1023 + 52), vd_set(0x1p52 + 1023));
    const vd f = (vd)((bits << 12 >> 12) + root_half) - 1.0, s = f / (f + 2.0);
    const vd series = s * s *
                      SERIES(s * s, 2.0 / 21, 2.0 / 19, 2.0 / 17, 2.0 / 15, 2.0 / 13, 2.0 / 11,
                             2.0 / 9, 2.0 / 7, 2.0 / 5, 2.0 / 3);
    vd y = vd_fma(n, vd_set(LN_2_HIGH), vd_fma(s, series - f, n * LN_2_LOW) + f);
    y = vd_select(x < (double)INFINITY, y, x);
    y = vd_select(x == 0.0, vd_set(-INFINITY), y);
    return vd_select(x < 0.0, vd_set(NAN), y);
}

// The second term gives back what rounding 1 + x lost.
INLINE vd vd_log1p(vd x) {
    const vd sum = x + 1.0, lost = (x - (sum - 1.0)) / sum;
    return vd_copysign(vd_log(sum) + vd_select(lost == lost, lost, (vd){0}), x);
}

INLINE vd vd_softplus(vd x) { return vd_at_least(x, (vd){0}) + vd_log1p(vd_exp(-vd_abs(x))); }

// sin(x), or with `cosine` 1, cos(x). Quarter turns are taken off with pi / 2 in four parts, whose
// products are exact for moderate x. The C library takes the other lanes.
static inline vd vd_sine_wave(vd x, int cosine) {
    const vd rounded = vd_fma(x, vd_set(0.6366197723675814), vd_set(ROUNDER));
    const vd n = rounded - ROUNDER;
    const vd r = x - n * 0x1.921fb544p0 - n * 0x1.0b4611a6p-34 - n * 0x1.3198a2ep-69 -
                 n * 0x1.b839a252049c1p-104;
    const vd odd = r * SERIES(r * r, 1.0 / 355687428096000, -1.0 / 1307674368000, 1.0 / 6227020800,
                              -1.0 / 39916800, 1.0 / 362880, -1.0 / 5040, 1.0 / 120, -1.0 / 6, 1);
    const vd even = SERIES(r * r, 1.0 / 20922789888000, -1.0 / 87178291200, 1.0 / 479001600,
                           -1.0 / 3628800, 1.0 / 40320, -1.0 / 720, 1.0 / 24, -0.5, 1);
    const vd_bits quarter = (vd_bits)rounded + cosine;
    vd y = (vd)((vd_bits)vd_blend(-(quarter & 1), even, odd) ^ (quarter >> 1 << 63));
    if (vmask_any(vf_less(vf_zero(), (vf)vd_select(vd_abs(x) > 0x1p20, vd_set(1), (vd){0}))))
        for (int i = 0; i < DOUBLE_LANES; i++)
            if (fabs(x[i]) > 0x1p20) y[i] = cosine ? cos(x[i]) : sin(x[i]);
    return y;
}
