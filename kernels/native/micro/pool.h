// Pooling and local response normalisation over channels-last data.
#pragma once
#include "targets.h"

typedef enum { POOL_MAX, POOL_AVERAGE, POOL_LP } PoolKind;

// Neighbouring output pixels whose windows have the same form. Distances are in elements.
typedef struct {
    const void *x;  // the first tap of the first pixel, but for `rows`
    void *y;
    const int64_t *rows;  // the distance to each row of the window
    int64_t row_count, taps, tap_step;
    int64_t pixels, pixel_step, channels;
    float scale;  // of an average
} PoolRun;

typedef struct {
    int64_t channels, before, after;  // the last two count neighbouring channels
    float bias, scale, beta;
} LrnForm;

typedef void (*PoolFunction)(const PoolRun *run);

enum { MAX_LOCATED_TAPS = 256 };

typedef struct {
    PoolFunction max_float, max_double, max_uint8, max_int8, average, l1_norm, l2_norm;
    // max_float for windows that are not empty, with each maximum's index among channels of `plane`
    // pixels. The first tap has index `first_pixel`.
    void (*locate_max)(const PoolRun *run, int64_t *indices, int64_t first_pixel, int64_t plane);
    // `squares` has room for before + pixels * (channels + after) + 16 floats; before <= after.
    void (*lrn)(const LrnForm *form, const float *x, float *y, int64_t pixels, float *squares);
} PoolOps;

DECLARE_TARGETS(PoolOps, pool)
