// Also built for: avx512bf16
#include "float16.h"
#include "vec/vec.h"

INLINE vf dot_pairs(vf a, vf b, vf sum) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum = vf_fma((vf)((vi)a & ~0xFFFF), (vf)((vi)b & ~0xFFFF), sum);
    typedef uint32_t words __attribute__((vector_size(sizeof(vf))));
    return vf_fma((vf)((words)a << 16), (vf)((words)b << 16), sum);
#endif
}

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
