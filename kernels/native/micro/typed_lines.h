// Folds and searches along lines, for the element types other than float32.
#pragma once
#include "element_types.h"
#include "reduce.h"

// How values become keys: unsigned numbers, of which the least belongs to the best value.
typedef struct {
    int dtype;  // float32, float64, int64 or uint64
    int largest;
    int nan_wins;  // or else NaN is worse than any number
} KeyOrder;

enum { KEYS_IN_A_MASK = 64 };

typedef struct {
    // As in ReduceOps, but `length` may be 0. MAXIMUM and MINIMUM take float64 and any integer
    // type; LOG_SUM_EXP float64; and the other folds float64, int64 and uint64.
    void (*rows)(Fold fold, int dtype, const void *x, int64_t rows, int64_t length, void *y);
    void (*columns)(Fold fold, int dtype, const void *x, int64_t length, int64_t stride,
                    int64_t width, void *y);
    // Of each row, which must then be dense, or of each column: MAX_FOLD_WIDTH at most. y may be x.
    void (*softmax)(const double *x, double *y, int64_t rows, int64_t stride, int64_t width,
                    int by_row, int logarithm);
    // `keys` may be x, if that has eight bytes a value.
    void (*make_keys)(const KeyOrder *order, const void *x, int64_t count, uint64_t *keys);
    // The position of each row's first or last least key.
    void (*least_in_rows)(const uint64_t *keys, int64_t rows, int64_t length, int last,
                          int64_t *positions);
    // Updates each column's least key so far, and its position. The rows count from `first_row`,
    // and a search starts at row 0.
    void (*least_in_columns)(const uint64_t *keys, int64_t first_row, int64_t rows, int64_t width,
                             int last, uint64_t *least, int64_t *positions);
    // A bit for each of up to KEYS_IN_A_MASK keys that is below the bar.
    uint64_t (*below)(const uint64_t *keys, int64_t count, uint64_t bar);
} TypedLineOps;

DECLARE_TARGETS(TypedLineOps, typed_lines)
