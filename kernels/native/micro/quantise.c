#include "quantise.h"

#include "../vec/integer.h"

// Runs the statements on each strip, with `left` a constant for all but the last.
#define EACH_STRIP(...)                      \
    do {                                     \
        int64_t i = 0;                       \
        for (; i + STRIP <= n; i += STRIP) { \
            const int64_t left = STRIP;      \
            __VA_ARGS__;                     \
        }                                    \
        if (i < n) {                         \
            const int64_t left = n - i;      \
            __VA_ARGS__;                     \
        }                                    \
    } while (0)
#define EACH_VECTOR UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++)

INLINE void load_strip(vf *strip, const float *x, int64_t left) {
    EACH_VECTOR strip[v] =
        left > v * LANES ? vf_load_upto(x + v * LANES, left - v * LANES) : vf_zero();
}

INLINE void store_strip(float *y, const vf *strip, int64_t left) {
    EACH_VECTOR if (left > v * LANES) vf_store_upto(y + v * LANES, strip[v], left - v * LANES);
}

// The range always includes zero, so the zeros beyond a tail do no harm.
static void widen_range(const float *x, int64_t n, float range[2]) {
    vf low[STRIP_VECTORS], high[STRIP_VECTORS], strip[STRIP_VECTORS];
    EACH_VECTOR low[v] = high[v] = vf_zero();
    EACH_STRIP(load_strip(strip, x + i, left); EACH_VECTOR {
        low[v] = vf_at_most(low[v], strip[v]);
        high[v] = vf_at_least(high[v], strip[v]);
    });
    EACH_VECTOR {
        range[0] = fminf(range[0], vf_smallest(low[v]));
        range[1] = fmaxf(range[1], vf_largest(high[v]));
    }
}

// Division is slow, and multiplying by the inverse rounds to the same integer unless near a tie.
INLINE void divide_for_rounding(vf *strip, float scale, float inverse) {
    const float integers_only = 0x1.8p23f;
    vf product[STRIP_VECTORS], furthest = vf_zero();
    EACH_VECTOR {
        product[v] = strip[v] * inverse;
        vf nearest = (product[v] + integers_only) - integers_only;
        furthest = vf_at_least(furthest, vf_abs(product[v] - nearest));
    }
    if (vmask_any(vf_less(vf_set(0.4999f), furthest))) EACH_VECTOR strip[v] /= scale;
    else EACH_VECTOR strip[v] = product[v];
}

static void quantise(const float *x, uint8_t *y, int64_t n, float scale, int zero, int flip) {
    const QuantRange bounds = {zero, 0, 255, flip};
    const float inverse = 1 / scale;
    vf strip[STRIP_VECTORS];
    if (isnormal(inverse))
        EACH_STRIP(load_strip(strip, x + i, left); divide_for_rounding(strip, scale, inverse);
                   store_quantised(y + i, strip, bounds, left, ANY_VALUES));
    else
        EACH_STRIP(load_strip(strip, x + i, left); EACH_VECTOR strip[v] /= scale;
                   store_quantised(y + i, strip, bounds, left, ANY_VALUES));
}

static void dequantise(const uint8_t *x, float *y, int64_t n, float scale, int zero, int flip) {
    vf strip[STRIP_VECTORS];
    EACH_STRIP(load_quantised(strip, x + i, flip, left);
               EACH_VECTOR strip[v] = (strip[v] - (float)zero) * scale;
               store_strip(y + i, strip, left));
}

INLINE void load_zeros(vf *strip, const uint8_t *zeros, int64_t i, int flip, int64_t left) {
    if (zeros) load_quantised(strip, zeros + i, flip, left);
    else EACH_VECTOR strip[v] = vf_set((float)flip);
}

static void quantise_each(const float *x, uint8_t *y, int64_t n, const float *scales,
                          const uint8_t *zeros, int flip) {
    vf strip[STRIP_VECTORS], scale[STRIP_VECTORS], zero[STRIP_VECTORS];
    EACH_STRIP(load_strip(strip, x + i, left); load_strip(scale, scales + i, left);
               load_zeros(zero, zeros, i, flip, left);
               EACH_VECTOR strip[v] = vf_round(strip[v] / scale[v]) + zero[v];
               store_quantised(y + i, strip, (QuantRange){0, 0, 255, flip}, left, ANY_VALUES));
}

static void dequantise_each(const uint8_t *x, float *y, int64_t n, const float *scales,
                            const uint8_t *zeros, int flip) {
    vf strip[STRIP_VECTORS], scale[STRIP_VECTORS], zero[STRIP_VECTORS];
    EACH_STRIP(load_quantised(strip, x + i, flip, left); load_strip(scale, scales + i, left);
               load_zeros(zero, zeros, i, flip, left);
               EACH_VECTOR strip[v] = (strip[v] - zero[v]) * scale[v];
               store_strip(y + i, strip, left));
}

INLINE vf load_factors(const void *factors, int64_t i, int step, int64_t left) {
    return step ? vf_load_upto((const float *)factors + i, left) : (vf)vi_spread(factors);
}

// NaN gives the lowest value, as it does for bytes.
static void quantise_wide(const float *x, int32_t *y, int64_t n, const float *scales,
                          const int32_t *zeros, int step, float low, float high) {
    for (int64_t i = 0; i < n; i += LANES) {
        vf q = vf_round(vf_load_upto(x + i, n - i) / load_factors(scales, i, step, n - i)) +
               vf_from_int((vi)load_factors(zeros, i, step, n - i));
        q = vf_select(vf_less(vf_set(low), q), vf_at_most(q, vf_set(high)), vf_set(low));
        vf_store_upto((float *)y + i, (vf)vf_truncate(q), n - i);
    }
}

// The difference of two int32 may need 33 bits, so its size and its sign are taken apart.
static void dequantise_wide(const int32_t *x, float *y, int64_t n, const float *scales,
                            const int32_t *zeros, int step) {
    for (int64_t i = 0; i < n; i += LANES) {
        const vi q = (vi)vf_load_upto((const float *)x + i, n - i);
        const vi zero = (vi)load_factors(zeros, i, step, n - i);
        const vu is_below = (vu)(q < zero), size = (((vu)q - (vu)zero) ^ is_below) - is_below;
        const vf centred = (vf)((vu) __builtin_convertvector(size, vf) | is_below << 31);
        vf_store_upto(y + i, centred * load_factors(scales, i, step, n - i), n - i);
    }
}

static void add(const uint8_t *first, int first_flip, const uint8_t *second, uint8_t *y, int64_t n,
                const ByteSum *shared) {
    const ByteSum sum = *shared;
    vf strip[STRIP_VECTORS];
    EACH_STRIP(load_quantised(strip, first + i, first_flip, left);
               store_byte_sum(y + i, strip, second + i, sum, left, ANY_VALUES));
}

static void look_up(const uint8_t *x, uint8_t *y, int64_t n, const uint8_t table[256]) {
    int64_t i = 0;
#if LANES == 16
    // Bits 1 to 6 choose a pair of entries, bit 7 the half of the table, and bit 0 one of the pair.
    __m512i part[4];
    UNROLLED_FOR (int j = 0; j < 4; j++) part[j] = _mm512_loadu_si512(table + 64 * j);
    for (; i + 32 <= n; i += 32) {
        __m256i bytes = _mm256_loadu_si256((const __m256i *)(x + i));
        __m512i words = _mm512_cvtepu8_epi16(bytes), index = _mm512_srli_epi16(words, 1);
        __m512i pairs = _mm512_mask_blend_epi16(_mm256_movepi8_mask(bytes),
                                                _mm512_permutex2var_epi16(part[0], index, part[1]),
                                                _mm512_permutex2var_epi16(part[2], index, part[3]));
        __mmask32 odd = _mm512_test_epi16_mask(words, _mm512_set1_epi16(1));
        pairs = _mm512_mask_srli_epi16(pairs, odd, pairs, 8);
        _mm256_storeu_si256((__m256i *)(y + i), _mm512_cvtepi16_epi8(pairs));
    }
#elif !defined(TARGET_PORTABLE) && defined(__aarch64__)
    for (; i + 16 <= n; i += 16) {
        uint8x16_t index = vld1q_u8(x + i), found = index;
        UNROLLED_FOR (int j = 0; j < 256; j += 64)
            found = vqtbx4q_u8(found, vld1q_u8_x4(table + j), vsubq_u8(index, vdupq_n_u8(j)));
        vst1q_u8(y + i, found);
    }
#endif
    for (; i < n; i++) y[i] = table[x[i]];
}

const QuantiseOps TARGETED(quantise) = {
    widen_range, quantise, dequantise,    quantise_each,   dequantise_each,
    add,         look_up,  quantise_wide, dequantise_wide,
};
