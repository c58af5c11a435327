// Also built for: avx512bf16 neonbf16
#include "float16.h"
#include "vec/vec.h"

INLINE vf dot_pairs(vf a, vf b, vf sum) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && !defined(TARGET_PORTABLE)
    return (vf)vbfdotq_f32(sum, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
#else
    sum = vf_fma((vf)((vi)a & ~0xFFFF), (vf)((vi)b & ~0xFFFF), sum);
    typedef uint32_t words __attribute__((vector_size(sizeof(vf))));
    return vf_fma((vf)((words)a << 16), (vf)((words)b << 16), sum);
#endif
}

// The matrix instruction rounds just as two dot products do, so a row's sum is the same in any
// tile.
#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && !defined(TARGET_PORTABLE)
typedef vf Sums;
typedef float Operand;
#define MATRIX_STEP(sums, a, b) \
    (vf) vbfmmlaq_f32(sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b))
#define DOT_STEP(sums, a, b) dot_pairs((vf)(a), (vf)(b), sums)
#include "vec/two_by_two.h"
#endif

#define MULTIPLY_ADD dot_pairs
#include "gemm_tile.h"

static void round_values(uint16_t *to, const float *from, int64_t count) {
    int64_t i = 0;
#if defined(__AVX512BF16__)
    for (; i + LANES <= count; i += LANES)
        _mm256_storeu_si256((__m256i *)(to + i), (__m256i)_mm512_cvtneps_pbh(vf_load(from + i)));
#endif
    for (; i < count; i++) to[i] = float_to_bfloat16(from[i]);
}

const Bfloat16Ops TARGETED(gemm_bfloat16) = {panel, round_values};
