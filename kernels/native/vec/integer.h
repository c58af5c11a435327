// The integer layer: exact dot products, and conversions between lanes and bytes.
//
//   vi_dot_pairs(sum, a, b)   adds to each lane the products of its two int16 in a and b
//   vi_dot_bytes(sum, a, b)   the same for four bytes, if HAS_BYTE_DOT. Those of b are signed, and
//                             those of a are unsigned unless BYTE_DOT_SIGNED.
//   vi_load_bytes(p)          LANES unsigned bytes; vh_load_bytes takes twice as many, as int16
//   vi_store_bytes(p, x)      LANES values that fit into int8; not in portable C
//   vf_to_int(x)              to nearest, ties to even
//   vi_settled(sum)           the same, but the compiler keeps what comes before and after apart
//   store_bounded(p, x, bounds, n, plain)
//                             rounds STRIP_VECTORS vectors of values below 2^31, adds the zero
//                             point, saturates, and stores the first n bytes. NaN gives the lowest.
#pragma once
#include "../epilogue.h"
#include "../quant_range.h"
#include "vec.h"

#define STRIP_VECTORS (REGISTERS / 8)
#define STRIP (STRIP_VECTORS * LANES)

typedef uint32_t vu __attribute__((vector_size(sizeof(vi))));
typedef uint16_t vh __attribute__((vector_size(sizeof(vi))));

INLINE vi vi_load(const void *p) {
    vi v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void vi_store(void *p, vi v) { memcpy(p, &v, sizeof v); }

// What is known of values that are to be quantised: nothing; that they are below 2^31; or that
// too, and that the quantised values are all of uint8 with a zero point of 0.
enum { ANY_VALUES, BOUNDED, PLAIN };

INLINE int is_plain(QuantRange bounds) {
    return !bounds.zero && !bounds.low && bounds.high == 255 && !bounds.flip;
}

// Four bytes, in every lane.
INLINE vi vi_spread(const void *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return vi_set(word);
}

// Sums wrap around, as the standard allows.
INLINE vi vi_add(vi a, vi b) { return (vi)((vu)a + (vu)b); }
INLINE vi vi_subtract_product(vi sum, vi a, int32_t b) {
    return (vi)((vu)sum - (vu)a * (uint32_t)b);
}

#if !defined(TARGET_PORTABLE) && defined(__AVX2__)

#if defined(__AVX512F__)
#define X86(name) _mm512_##name
typedef __m512i vbits;
#else
#define X86(name) _mm256_##name
typedef __m256i vbits;
#endif

// Makes GCC finish a sum here, rather than compute all of a tile's products first and spill them.
INLINE vi vi_settled(vi sum) {
    __asm__("" : "+v"(sum));
    return sum;
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_BYTE_DOT 1
// Given the intrinsics, GCC copies each accumulator to another register and back.
#if defined(__AVX512VNNI__)
#define DOT(name) __asm__(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define DOT(name) __asm__("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

INLINE vi vi_dot_bytes(vi sum, vi a, vi b) {
    DOT("vpdpbusd");
    return sum;
}

INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    DOT("vpdpwssd");
    return sum;
}
#else
INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    // Given the intrinsic, GCC adds into another register and copies the sum back.
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(X86(madd_epi16)((vbits)a, (vbits)b)));
    return sum;
}
#endif

INLINE vi vf_to_int(vf x) { return (vi)X86(cvtps_epi32)(x); }

// Two vectors as int16 with the zero point added, interleaved in groups of four.
INLINE vbits to_int16(const vf *x, int zero, int plain) {
    vbits pairs = X86(packs_epi32)((vbits)vf_to_int(x[0]), (vbits)vf_to_int(x[1]));
    return plain ? pairs : X86(adds_epi16)(pairs, X86(set1_epi16)((short)zero));
}

#if defined(__AVX512F__)
INLINE vi vi_load_bytes(const uint8_t *p) {
    return (vi)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)p));
}

INLINE void vi_store_bytes(int8_t *p, vi x) {
    _mm_storeu_si128((__m128i *)p, _mm512_cvtepi32_epi8((vbits)x));
}

INLINE vh vh_load_bytes(const uint8_t *p) {
    return (vh)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i *)p));
}

INLINE void store_bounded(uint8_t *p, const vf *x, QuantRange bounds, int64_t n, int plain) {
    const vi order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    vbits bytes =
        _mm512_packus_epi16(to_int16(x, bounds.zero, plain), to_int16(x + 2, bounds.zero, plain));
    bytes = _mm512_permutexvar_epi32((vbits)order, bytes);
    if (!plain) {
        bytes = _mm512_max_epu8(bytes, _mm512_set1_epi8((char)bounds.low));
        bytes = _mm512_min_epu8(bytes, _mm512_set1_epi8((char)bounds.high));
        bytes ^= _mm512_set1_epi8((char)bounds.flip);
    }
    if (n >= STRIP) _mm512_storeu_si512(p, bytes);
    else _mm512_mask_storeu_epi8(p, (1ull << n) - 1, bytes);
}
#else
INLINE vi vi_load_bytes(const uint8_t *p) {
    return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)p));
}

INLINE void vi_store_bytes(int8_t *p, vi x) {
    __m128i low = _mm256_castsi256_si128((vbits)x), high = _mm256_extracti128_si256((vbits)x, 1);
    __m128i pairs = _mm_packs_epi32(low, high);
    _mm_storel_epi64((__m128i *)p, _mm_packs_epi16(pairs, pairs));
}

INLINE vh vh_load_bytes(const uint8_t *p) {
    return (vh)_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)p));
}

INLINE void store_bounded(uint8_t *p, const vf *x, QuantRange bounds, int64_t n, int plain) {
    vbits pairs = to_int16(x, bounds.zero, plain);
    __m128i bytes =
        _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
    bytes = _mm_shuffle_epi32(bytes, 0xD8);
    if (!plain) {
        bytes = _mm_max_epu8(bytes, _mm_set1_epi8((char)bounds.low));
        bytes = _mm_min_epu8(bytes, _mm_set1_epi8((char)bounds.high));
        bytes ^= _mm_set1_epi8((char)bounds.flip);
    }
    if (n >= STRIP) _mm_storeu_si128((__m128i *)p, bytes);
    else memcpy(p, &bytes, (size_t)n);
}
#endif

#elif !defined(TARGET_PORTABLE)

INLINE vi vi_settled(vi sum) { return sum; }

#if defined(__ARM_FEATURE_DOTPROD)
#define HAS_BYTE_DOT 1
#define BYTE_DOT_SIGNED 1
INLINE vi vi_dot_bytes(vi sum, vi a, vi b) {
    return (vi)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
}
#endif

INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    int32x4_t low = vmull_s16(vget_low_s16(x), vget_low_s16(y));
    return vi_add(sum, (vi)vpaddq_s32(low, vmull_high_s16(x, y)));
}

INLINE vi vf_to_int(vf x) { return (vi)vcvtnq_s32_f32((float32x4_t)x); }

INLINE vi vi_load_bytes(const uint8_t *p) {
    return (vi)vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8((uint8x16_t)vi_spread(p)))));
}

INLINE void vi_store_bytes(int8_t *p, vi x) {
    int16x4_t pairs = vmovn_s32((int32x4_t)x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(pairs, pairs));
    memcpy(p, &bytes, LANES);
}

INLINE vh vh_load_bytes(const uint8_t *p) { return (vh)vmovl_u8(vld1_u8(p)); }

INLINE void store_bounded(uint8_t *p, const vf *x, QuantRange bounds, int64_t n, int plain) {
    (void)plain;
    float32x4_t low = vdupq_n_f32((float)(bounds.low - bounds.zero));
    int16x4_t narrow[4];
    UNROLLED_FOR (int v = 0; v < 4; v++)
        narrow[v] = vqmovn_s32(vcvtnq_s32_f32(vmaxnmq_f32((float32x4_t)x[v], low)));
    int16x8_t zero = vdupq_n_s16((int16_t)bounds.zero);
    int16x8_t first = vqaddq_s16(vcombine_s16(narrow[0], narrow[1]), zero);
    int16x8_t second = vqaddq_s16(vcombine_s16(narrow[2], narrow[3]), zero);
    uint8x16_t bytes = vcombine_u8(vqmovun_s16(first), vqmovun_s16(second));
    bytes = veorq_u8(vminq_u8(bytes, vdupq_n_u8(bounds.high)), vdupq_n_u8(bounds.flip));
    if (n >= STRIP) vst1q_u8(p, bytes);
    else memcpy(p, &bytes, (size_t)n);
}

#else

INLINE vi vi_settled(vi sum) { return sum; }

INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    vi low = ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16);
    return vi_add(sum, low + (a >> 16) * (b >> 16));
}

INLINE vi vf_to_int(vf x) { return vf_truncate(vf_round(x)); }
INLINE vi vi_load_bytes(const uint8_t *p) { return (vi){p[0], p[1], p[2], p[3]}; }

INLINE vh vh_load_bytes(const uint8_t *p) {
    return (vh){p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]};
}

INLINE void store_bounded(uint8_t *p, const vf *x, QuantRange bounds, int64_t n, int plain) {
    (void)plain;
    vf low = vf_set((float)(bounds.low - bounds.zero));
    vf high = vf_set((float)(bounds.high - bounds.zero));
    UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++) {
        vi quant = vf_to_int(vf_at_most(vf_select(vf_less(low, x[v]), x[v], low), high));
        quant = (quant + bounds.zero) ^ bounds.flip;
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            if (v * LANES + i < n) p[v * LANES + i] = (uint8_t)quant[i];
    }
}

#endif

#ifndef HAS_BYTE_DOT
#define HAS_BYTE_DOT 0
#endif
#ifndef BYTE_DOT_SIGNED
#define BYTE_DOT_SIGNED 0
#endif

INLINE int32_t vi_sum(vi x) {
#if LANES == 16
    return _mm512_reduce_add_epi32((vbits)x);
#else
    uint32_t sum = 0;
    UNROLLED_FOR (int i = 0; i < LANES; i++) sum += (uint32_t)x[i];
    return (int32_t)sum;
#endif
}

INLINE void store_quantised(uint8_t *p, vf *x, QuantRange bounds, int64_t n, const int known) {
    if (known == ANY_VALUES)
        UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++) x[v] = vf_at_most(x[v], vf_set(256));
    store_bounded(p, x, bounds, n, known == PLAIN);
}

// The first n of a strip of bytes, each xor `flip`, as floats.
INLINE void load_quantised(vf *x, const uint8_t *p, int flip, int64_t n) {
    uint8_t tail[STRIP];
    if (n < STRIP) p = memcpy(memset(tail, 0, STRIP), p, (size_t)n);
    UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++)
        x[v] = vf_from_int(vi_load_bytes(p + v * LANES) ^ flip);
}

INLINE void store_byte_sum(uint8_t *p, const vf *first, const uint8_t *second, ByteSum sum,
                           int64_t n, const int known) {
    vf x[STRIP_VECTORS];
    load_quantised(x, second, known == PLAIN ? 0 : sum.second_flip, n);
    UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++) {
        x[v] = vf_fma(x[v], vf_set(sum.second_weight), vf_set(sum.offset));
        x[v] = vf_fma(first[v], vf_set(sum.first_weight), x[v]);
    }
    store_quantised(p, x, sum.bounds, n, known);
}

// Stores up to `left` floats at y[at], after the stages of an epilogue that fit into registers.
INLINE void store_output(const Epilogue *epilogue, float *y, int64_t at, vf value, int64_t left) {
    if (epilogue) {
        if (epilogue->residual) value += vf_load_upto(epilogue->residual + at, left);
        value = vf_clamp(value, vf_set(epilogue->low), vf_set(epilogue->high));
    }
    vf_store_upto(y + at, value, left);
}
