// Elementwise work on 8-bit tensors. `flip` is 0x80 for int8 and 0 for uint8.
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
} QuantiseOps;

DECLARE_TARGETS(QuantiseOps, quantise)
