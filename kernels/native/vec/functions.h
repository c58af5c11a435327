// Transcendental functions over vectors, accurate to a few units in the last place. NaN gives NaN.
#pragma once
#include "vec.h"

// x * 2^n for a whole number n from -151 to 129.
INLINE vf vf_scale_by_power_of_two(vf x, vf n) {
#if LANES == 16
    return _mm512_scalef_ps(x, n);
#else
    vi whole = vf_truncate(vf_select(vf_equal(n, n), n, vf_zero())), half = whole >> 1;
    return x * (vf)((half + 127) << 23) * (vf)((whole - half + 127) << 23);
#endif
}

// Splits x into n ln 2 + r, and returns exp(r) - 1.
INLINE vf vf_exp_parts(vf x, vf *n) {
    const vf shifter = vf_set(0x1.8p23f);  // adding it rounds to a whole number
    *n = vf_fma(x, vf_set(1.44269504f), shifter) - shifter;
    vf r = vf_fma(*n, vf_set(-0.693359375f), x);
    r = vf_fma(*n, vf_set(2.12194440e-4f), r);
    vf p = vf_fma(vf_set(1.39412e-3f), r, vf_set(8.36684e-3f));
    p = vf_fma(p, r, vf_set(4.166635e-2f));
    p = vf_fma(p, r, vf_set(1.6666541e-1f));
    p = vf_fma(p, r, vf_set(0.5f));
    return vf_fma(p, r * r, r);
}

// Many processors underflow very slowly, so a result of zero is chosen, not computed.
INLINE vf vf_exp(vf x) {
    vmask vanishes = vf_less(x, vf_set(-104.0f));
    vf n, rest = vf_exp_parts(vf_at_most(x, vf_set(89.0f)), &n);
#if LANES == 16
    return _mm512_maskz_scalef_ps(~vanishes, rest + 1.0f, n);
#else
    return vf_scale_by_power_of_two(vf_select(vanishes, vf_zero(), rest + 1.0f),
                                    vf_select(vanishes, vf_zero(), n));
#endif
}

// For x from -80 to 89.
INLINE vf vf_expm1_in_range(vf x) {
    vf n, rest = vf_exp_parts(x, &n);
    vf half_power = vf_scale_by_power_of_two(vf_set(0.5f), n);
    return vf_fma(rest, half_power, half_power - 0.5f) * 2.0f;
}

INLINE vf vf_expm1(vf x) {
    vf growth = vf_expm1_in_range(vf_clamp(x, vf_set(-18.0f), vf_set(89.0f)));
    return vf_copysign(growth, x);
}

// The coefficients run from the highest power down.
INLINE vf vf_horner(vf x, const float *coefficients, int count) {
    vf sum = vf_set(coefficients[0]);
    UNROLLED_FOR (int i = 1; i < count; i++) sum = vf_fma(sum, x, vf_set(coefficients[i]));
    return sum;
}

#define POLYNOMIAL(x, ...) \
    vf_horner(x, (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

// 2^x, cheaper than vf_exp. Below 2^-126 it may give zero, and above 2^127 infinity.
INLINE vf vf_exp2(vf x) {
#if LANES == 16
    vf fraction = _mm512_reduce_ps(x, _MM_FROUND_NO_EXC), whole = x - fraction;
#else
    const vf shifter = vf_set(0x1.8p23f + 127);  // leaves the biased exponent in the low bits
    x = vf_clamp(x, vf_set(-127.0f), vf_set(128.0f));
    vf shifted = x + shifter, fraction = x - (shifted - shifter);
#endif
    vf power = POLYNOMIAL(fraction, 1.32647564e-3f, 9.67152324e-3f, 5.55073395e-2f, 0.240222424f,
                          0.693147004f, 1.0f);
#if LANES == 16
    return _mm512_scalef_ps(power, whole);
#else
    return power * (vf)((vi)shifted << 23);
#endif
}

// 1 / x for x from 1 to infinity. Narrower vectors divide as fast as they would refine an estimate.
INLINE vf vf_reciprocal_above_one(vf x) {
#if LANES == 16
    vmask normal = _mm512_cmp_ps_mask(x, vf_set(0x1p125f), _CMP_NGT_UQ);  // the others give zero
    vf estimate = _mm512_maskz_rcp14_ps(normal, x);
    vf error = _mm512_fnmadd_ps(x, estimate, vf_set(1.0f));
    return _mm512_maskz_fmadd_ps(normal, estimate, error, estimate);
#else
    return 1.0f / x;
#endif
}

#define LOG2_E 1.44269504f

// 1 / (1 + 2^x)
INLINE vf vf_falling_logistic(vf x) {
#if LANES == 16
    x = vf_at_least(x, vf_set(-30.0f));  // saves a slow underflow
#endif
    return vf_reciprocal_above_one(1.0f + vf_exp2(x));
}

INLINE vf vf_sigmoid(vf x) { return vf_falling_logistic(x * -LOG2_E); }
INLINE vf vf_silu(vf x) { return x * vf_sigmoid(x); }

INLINE vf vf_tanh(vf x) {
    vf n, rest = vf_exp_parts(vf_at_most(vf_abs(x), vf_set(10.0f)) * 2.0f, &n);
#if LANES == 16
    vf power = _mm512_scalef_ps(vf_set(1.0f), n);
#else
    vf power = (vf)((vi)(n + (0x1.8p23f + 127)) << 23);
#endif
    vf grown = vf_fma(rest, power, power - 1.0f);
    return vf_copysign(grown / (grown + 2.0f), x);
}

INLINE vf vf_erf(vf x) {
    vf size = vf_at_most(vf_abs(x), vf_set(4.0f));
    vf log_erfc =
        size * POLYNOMIAL(size, -3.4084107e-5f, 3.38643236e-4f, -1.14920328e-3f, -3.23993823e-4f,
                          1.93887986e-2f, -0.102831721f, -0.636614919f, -1.12837923f);
    return vf_copysign(vf_expm1_in_range(log_erfc), x);
}

// max(x, 0) - |x| P(N > |x|) for a standard normal N, whose tail has a nearly quadratic logarithm.
INLINE vf vf_gelu(vf x) {
    vf size = vf_at_most(vf_abs(x), vf_set(6.5f));
    vf log2_tail = POLYNOMIAL(size, 4.07401785e-6f, -1.4698373e-5f, -5.52092737e-4f, 7.59333046e-3f,
                              -5.28418534e-2f, -0.459106594f, -1.1511147f, -1.0f);
    return vf_fma(-size, vf_exp2(log2_tail), vf_at_least(x, vf_zero()));
}

// x (1 + tanh(u)) / 2 is x sigmoid(2u).
INLINE vf vf_gelu_tanh(vf x) {
    const float linear = -2 * 0.797884561f * LOG2_E;
    vf exponent = x * vf_fma(x * x, vf_set(0.044715f * linear), vf_set(linear));
    return x * vf_falling_logistic(exponent);
}

INLINE vf vf_hard_swish(vf x) {
    return x * vf_clamp(vf_fma(x, vf_set(1.0f / 6), vf_set(0.5f)), vf_zero(), vf_set(1.0f));
}

INLINE vf vf_mish(vf x) {
    vf power = vf_exp(vf_at_most(x, vf_set(20.0f))), grown = power * (power + 2.0f);
    return x * (grown / (grown + 2.0f));
}

// Splits x into 2^n m with m near 1, and sums the series of 2 atanh((m - 1) / (m + 1)).
INLINE vf vf_log(vf x) {
    const int32_t root_half = 0x3F3504F3;
    vmask subnormal = vf_less(x, vf_set(0x1p-126f));
    vi bits = (vi)vf_abs(vf_select(subnormal, x * 0x1p23f, x)) - root_half;
    vf n = vf_from_int(bits >> 23) - vf_select(subnormal, vf_set(23.0f), vf_zero());
    vf f = (vf)((bits & 0x7FFFFF) + root_half) - 1.0f, s = f / (f + 2.0f), square = s * s;
    vf series = square * POLYNOMIAL(square, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3);
    vf y = vf_fma(n, vf_set(0.693147181f), vf_fma(s, series - f, f));
    y = vf_select(vf_less(x, vf_set(INFINITY)), y, x);
    y = vf_select(vf_equal(x, vf_zero()), vf_set(-INFINITY), y);
    return vf_select(vf_less(x, vf_zero()), vf_set(NAN), y);
}

// The second term gives back what rounding 1 + x lost.
INLINE vf vf_log1p(vf x) {
    vf sum = x + 1.0f, lost = (x - (sum - 1.0f)) / sum;
    return vf_copysign(vf_log(sum) + vf_select(vf_equal(lost, lost), lost, vf_zero()), x);
}

INLINE vf vf_softplus(vf x) { return vf_at_least(x, vf_zero()) + vf_log1p(vf_exp(-vf_abs(x))); }

// Defines `name` as a function of the C library, applied lane by lane.
#define BY_LANE(name, function)                                \
    static inline vf name(vf x) {                              \
        for (int i = 0; i < LANES; i++) x[i] = function(x[i]); \
        return x;                                              \
    }
BY_LANE(vf_sin_by_lane, sinf)
BY_LANE(vf_cos_by_lane, cosf)

// sin(x + phase pi). Whole multiples of pi are taken off in double precision.
INLINE vf vf_sine_wave(vf x, float phase) {
    typedef double vd __attribute__((vector_size(LANES * sizeof(double))));
    const vf shifter = vf_set(0x1.8p23f);
    vf shifted = vf_fma(x, vf_set(0.318309886f), vf_set(phase)) + shifter;
    vd turns = __builtin_convertvector(shifted - shifter - phase, vd);
    vf r = __builtin_convertvector(__builtin_convertvector(x, vd) - turns * 3.141592653589793, vf);
    vf sine = r * POLYNOMIAL(r * r, 1.0f / 6227020800, -1.0f / 39916800, 1.0f / 362880,
                             -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1.0f);
    return vf_clamp((vf)((vi)sine ^ ((vi)shifted << 31)), vf_set(-1.0f), vf_set(1.0f));
}

// A lane's result does not depend on its neighbours, whichever way they go.
INLINE vf vf_sin(vf x) {
    vmask far = vf_less(vf_set(0x1p17f), vf_abs(x));
    vf near = vf_sine_wave(x, 0.0f);
    return vmask_any(far) ? vf_select(far, vf_sin_by_lane(x), near) : near;
}

INLINE vf vf_cos(vf x) {
    vmask far = vf_less(vf_set(0x1p17f), vf_abs(x));
    vf near = vf_select(vf_less(vf_abs(x), vf_set(0x1p-12f)), vf_set(1.0f), vf_sine_wave(x, 0.5f));
    return vmask_any(far) ? vf_select(far, vf_cos_by_lane(x), near) : near;
}

INLINE vf vf_atan(vf x) {
    // Brought within tan(pi / 8) of zero, by turning back a quarter or an eighth of a circle.
    const vf size = vf_abs(x), one = vf_set(1.0f);
    vmask steep = vf_less(vf_set(2.41421356f), size),
          middling = vf_less(vf_set(0.414213562f), size);
    vf t = vf_select(steep, -one, vf_select(middling, size - 1.0f, size)) /
           vf_select(steep, size, vf_select(middling, size + 1.0f, one));
    vf turned =
        vf_select(steep, vf_set(1.57079633f), vf_select(middling, vf_set(0.785398163f), vf_zero()));
    vf series = POLYNOMIAL(t * t, 1.0f / 17, -1.0f / 15, 1.0f / 13, -1.0f / 11, 1.0f / 9, -1.0f / 7,
                           1.0f / 5, -1.0f / 3);
    return vf_copysign(turned + vf_fma(t * t * t, series, t), x);
}

static inline vf vf_tan(vf x) { return vf_sin(x) / vf_cos(x); }
static inline vf vf_asin(vf x) { return vf_atan(x / vf_sqrt((1.0f - x) * (1.0f + x))); }
static inline vf vf_acos(vf x) { return vf_atan(vf_sqrt((1.0f - x) / (1.0f + x))) * 2.0f; }

// exp(x) / 2, which is finite for longer than exp(x).
INLINE vf vf_half_exp(vf x) {
    const vmask is_large = vf_less(vf_set(80.0f), x);
    const vf scale = vf_select(is_large, vf_set(4443055.26f), vf_set(0.5f));  // exp(16) / 2
    return vf_exp(vf_select(is_large, x - 16.0f, x)) * scale;
}

static inline vf vf_cosh(vf x) {
    const vf half = vf_half_exp(vf_abs(x));
    return half + 0.25f / half;
}

static inline vf vf_sinh(vf x) {
    const vf size = vf_abs(x), grown = vf_expm1(size);
    const vf moderate = (grown + grown / (grown + 1.0f)) * 0.5f;
    return vf_copysign(vf_select(vf_less(vf_set(20.0f), size), vf_half_exp(size), moderate), x);
}

// log(x + sqrt(x^2 +- 1)), given how far its argument exceeds 1. That overflows for large x.
INLINE vf vf_hyperbolic_area(vf x, vf excess) {
    const vmask is_large = vf_less(vf_set(0x1p12f), x);
    return vf_log1p(vf_select(is_large, x - 1.0f, excess)) +
           vf_select(is_large, vf_set(0.693147181f), vf_zero());
}

static inline vf vf_asinh(vf x) {
    const vf size = vf_abs(x), square = x * x;
    return vf_copysign(vf_hyperbolic_area(size, size + square / (1.0f + vf_sqrt(square + 1.0f))),
                       x);
}

static inline vf vf_acosh(vf x) {
    const vf above = x - 1.0f;
    return vf_hyperbolic_area(x, above + vf_sqrt(above) * vf_sqrt(x + 1.0f));
}

static inline vf vf_atanh(vf x) {
    const vf size = vf_abs(x);
    const vf area = vf_copysign(vf_log1p((size + size) / (1.0f - size)) * 0.5f, x);
    return vf_select(vf_less(vf_set(1.0f), size), vf_set(NAN), area);
}

// In double precision, so that powers of whole numbers come out exact. The C library takes the
// lanes whose operands or result are out of the ordinary.
static inline vf vf_pow(vf x, vf y) {
    typedef double vd __attribute__((vector_size(LANES * sizeof(double))));
#define WIDE(v) __builtin_convertvector(v, vd)
    const int32_t root_half = 0x3F3504F3;
    const vf size = vf_abs(x), zero = vf_zero(), one = vf_set(1.0f);
    vi bits = (vi)size - root_half;
    vd m = WIDE((vf)((bits & 0x7FFFFF) + root_half)), s = (m - 1.0) / (m + 1.0), square = s * s;
    vd series = square * (1.0 / 13) + 1.0 / 11;
    UNROLLED_FOR (int i = 9; i > 0; i -= 2) series = series * square + 1.0 / i;
    vd exponent = WIDE(y) * (WIDE(bits >> 23) + s * series * 2.8853900817779268);
    vf whole = vf_round(__builtin_convertvector(exponent, vf));
    vd r = (exponent - WIDE(whole)) * 0.6931471805599453, power = r * (1.0 / 9) + 1.0;
    UNROLLED_FOR (int i = 8; i > 0; i--) power = power * (r * (1.0 / i)) + 1.0;
#undef WIDE
    vmask in_range = vf_less(vf_abs(whole), vf_set(126.0f)), vanishes = vf_equal(x, zero);
    vf result = vf_scale_by_power_of_two(__builtin_convertvector(power, vf),
                                         vf_select(in_range, whole, zero));
    vf unusual = vf_select(in_range, zero, one);
    unusual = vf_select(vf_equal(size, vf_clamp(size, vf_set(0x1p-126f), vf_set(0x1p127f))),
                        unusual, one);
    unusual = vf_select(vanishes, vf_select(vf_less(zero, y), zero, one), unusual);
    vmask is_whole = vf_equal(y, vf_round(y)), is_even = vf_equal(y * 0.5f, vf_round(y * 0.5f));
    unusual = vf_select(is_whole, unusual, vf_select(vf_less(x, zero), one, unusual));
    result = vf_select(vanishes, zero, result);
    result = vf_select(is_whole, vf_select(is_even, result, vf_copysign(result, x)), result);
    if (vmask_any(vf_less(zero, unusual)))
        for (int i = 0; i < LANES; i++)
            if (unusual[i]) result[i] = powf(x[i], y[i]);
    return result;
}
