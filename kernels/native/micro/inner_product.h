// Winograd's inner product (1968): a float32 tile that trades a third of its multiplications for
// additions. It pays on cores that issue vector additions beside their multiply-adds.
//
//     a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1
//                   = (a0 - b1)(b0 - a1) + a0 a1 + b0 b1
//
// The last two terms belong to a row and to a column alone, so they are summed in advance. Of each
// six steps of the depth, 0 and 1 take the first form, 3 and 4 the second, and 2 and 5 are plain.
// The forms alternate so that the terms cancel where values have one sign, as after a ReLU.
//
// Adding a to b loses the smaller, so both are first balanced: each row and each column is divided
// by a power of two that brings it to about the same L2 norm.
#pragma once
#include "gemm.h"

// Rows are staged at a fixed distance, so that a tile needs one pointer for all. It is an odd
// number of cache lines, which spreads them over the cache's sets.
enum { MAX_SLAB = 768, STAGED_STRIDE = MAX_SLAB + 16 };

typedef struct {
    float scale;  // what the row was divided by; 0 if it needs the plain tile, and is unchanged
    float term;
} RowBalance;

// A panel of float32, with `scales` and without a table, whose rows are staged and balanced.
typedef struct {
    Panel panel;
    const RowBalance *rows;
    const float *terms;  // of the columns
} InnerPanel;

// Weights as [depth, width]. The depth is multiplied in slabs, each with terms of its own.
typedef struct {
    float *values;
    int64_t depth, slab;
    int width;
    float *scales;  // [width]: what each column was divided by
    float *terms;   // [slabs, width]
    float *gains;   // [depth]: the squares of the balanced weights in each row are added to these
} ColumnBalance;

typedef struct {
    int tile_rows;
    void (*panel)(const InnerPanel *);
    // Returns false, having changed nothing, if a column's norm is not finite.
    int (*balance_columns)(const ColumnBalance *);
    // Stages rows, in place if need be, with zeros up to a whole vector. `gains` are those of
    // `balance_columns`, of which an ordinary one is `usual_gain`.
    void (*balance_rows)(float *to, RowBalance *, const float *from, int64_t from_stride,
                         int64_t rows, int64_t depth, const float *gains, float usual_gain);
    // Widens [depth, stride] of 16-bit weights to [depth, width], and divides by the scales.
    void (*widen)(float *to, int width, const uint16_t *from, int stride, int64_t depth, Format,
                  const float *scales);
} InnerProductOps;

DECLARE_TARGETS(InnerProductOps, inner_product)

// Of a balanced row or column. It is small so that the plain tile's sums, which are scaled back
// only at the end, overflow no sooner than with the weights as they were.
static const float BALANCED_NORM = 0x1p-6f;
