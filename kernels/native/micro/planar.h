// Convolution with vectors along the pixels, for layers with too few channels to fill them.
#pragma once
#include "targets.h"

typedef struct {
    int64_t offset;  // from an output pixel to the input that the tap reads
    int64_t weight;  // its place among one filter's taps
} PlanarTap;

// y[o][i] = bias[o] + the sum over channels c and taps t of x[c][i + t.offset] * w[o][c][t.weight]
typedef struct {
    const float *x, *weights, *bias;  // the last may be NULL
    float *y;
    const PlanarTap *taps;
    int64_t tap_count, length, inputs, outputs;
    int64_t x_stride, y_stride;           // from one channel to the next
    int64_t input_stride, output_stride;  // among the weights
} Correlation;

typedef struct {
    void (*correlate)(const Correlation *correlation);
} PlanarOps;

DECLARE_TARGETS(PlanarOps, planar)
