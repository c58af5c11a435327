// Elementwise work on quantised tensors. `flip` is 0x80 for int8 and 0 for uint8.
#pragma once
#include "../quant_range.h"
#include "../targets.h"

typedef struct {
    // Widens `range`, the least and the greatest value so far. NaN is passed over.
    void (*widen_range)(const float *x, int64_t n, float range[2]);
    void (*quantise)(const float *x, uint8_t *y, int64_t n, float scale, int zero, int flip);
    void (*dequantise)(const uint8_t *x, float *y, int64_t n, float scale, int zero, int flip);
    // With a scale and a zero point for each element. `zeros` may be NULL.
    void (*quantise_each)(const float *x, uint8_t *y, int64_t n, const float *scales,
                          const uint8_t *zeros, int flip);
    void (*dequantise_each)(const uint8_t *x, float *y, int64_t n, const float *scales,
                            const uint8_t *zeros, int flip);
    void (*add)(const uint8_t *first, int first_flip, const uint8_t *second, uint8_t *y, int64_t n,
                const ByteSum *sum);
    void (*look_up)(const uint8_t *x, uint8_t *y, int64_t n, const uint8_t table[256]);
    // For wider types, held as int32. With `step` 0, one scale and zero point serve all values.
    void (*quantise_wide)(const float *x, int32_t *y, int64_t n, const float *scales,
                          const int32_t *zeros, int step, float low, float high);
    void (*dequantise_wide)(const int32_t *x, float *y, int64_t n, const float *scales,
                            const int32_t *zeros, int step);
} QuantiseOps;

DECLARE_TARGETS(QuantiseOps, quantise)
