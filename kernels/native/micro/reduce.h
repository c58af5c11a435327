// float32 reductions.
#pragma once
#include "targets.h"

typedef enum { SUM, SUM_ABS, SUM_SQUARE, PRODUCT, MAXIMUM, MINIMUM, LOG_SUM_EXP } Fold;

enum { MAX_FOLD_WIDTH = 1024 };

// `length` is at least 1 throughout.
typedef struct {
    // y[r] is the fold of the `length` values from x[r * length] on.
    void (*rows)(Fold fold, const float *x, int64_t rows, int64_t length, float *y);
    // y[c] is the fold of `length` values, `stride` apart, from x[c] on; at most MAX_FOLD_WIDTH.
    void (*columns)(Fold fold, const float *x, int64_t length, int64_t stride, int64_t width,
                    float *y);
    void (*divide)(float *y, int64_t count, float divisor);
    void (*take_roots)(float *y, int64_t count);
    void (*take_logarithms)(float *y, int64_t count);
    // The position of the first or last extreme of each row or column. NaN beats any number.
    void (*row_extremes)(const float *x, int64_t rows, int64_t length, int largest, int last,
                         int64_t *y);
    void (*column_extremes)(const float *x, int32_t length, int64_t stride, int64_t width,
                            int largest, int last, int64_t *y);
} ReduceOps;

DECLARE_TARGETS(ReduceOps, reduce)
