// Products of floats, computed in integers of 16 or 8 bits: `precision="int16"` and `"int8"`.
//
// The depth is cut into blocks. Each block of each row of activations has a scale of its own, and
// each column of weights has one. A block is summed exactly in int32, and blocks are added as
// floats.
//
// Before it is rounded, step k of the depth is multiplied by a factor in the activations and
// divided by it in the weights. The factor is below 1 where the weights' row k is unusually small,
// so that activations compete for a block's range by what they add to the result, whatever units
// they come in.
//
//   int16  Blocks are scaled by their L2 norms. By Cauchy-Schwarz no sum can pass 31 bits.
//   int8   Each ROTATED values of both operands go through a Hadamard transform, which keeps their
//          dot product and spreads an outlier over all of them. Blocks are scaled by their peaks.
#pragma once
#include "../targets.h"
#include "gemm.h"

// Blocks are multiples of ROTATED long. The last may be shorter, and is filled up with zeros: to a
// pair of int16, or to ROTATED int8.
enum { ROTATED = 64, LONGEST_BLOCK = 256, WIDEST_LANES = 16 };

// Row scales are made this much smaller and column scales larger, so that a sum times its row's
// scale is no larger than the activations were, and cannot overflow.
#define HEADROOM 0x1p16f

// A 32-bit word holds consecutive values.
static inline int64_t scaled_words(int64_t values, int bits) {
    return bits == 16 ? (values + 1) / 2 : (values + ROTATED - 1) / ROTATED * (ROTATED / 4);
}

// One block of some rows of activations, before and after rounding.
typedef struct {
    // Row r is at a + r * a_stride or, if there is a table, in pieces of `piece` values: piece t is
    // at table[t * rows + r] + a_offset. The block begins `skipped` values into the first.
    const float *a;
    const float *const *table;
    int64_t a_stride, a_offset, piece, skipped;
    int64_t rows, length;
    const float *factors;  // readable for a vector beyond the block
    int32_t *words;        // written in whole vectors
    int64_t word_stride;
    float *scales;  // one for each row, written in whole vectors
} RowBlock;

// A panel of weights has a row of `width` words for each word of the depth. In int8, each block
// starts with one more row: the sums that cancel the zero point of the activations.
static inline int64_t scaled_panel_rows(int64_t depth, int64_t block, int bits) {
    return scaled_words(depth, bits) + (bits == 8 ? (depth + block - 1) / block : 0);
}

// c[rows, columns] = clamp(a b + bias + addend), over whole blocks of the depth.
typedef struct {
    const int32_t *a;
    const float *row_scales;  // of block i and row r: [i * scale_stride + r]
    int64_t a_stride, scale_stride;
    int64_t words, block_words;
    int has_infinities;
    const int32_t *b;  // its width is `columns` rounded up to whole vectors
    const float *column_scales;
    int columns;
    int64_t rows;
    float *c;
    int64_t c_stride;
    const float *bias;    // or NULL
    const float *addend;  // or NULL; laid out like c, which it may be
    float low, high;
    Lookahead *ahead;  // its pace is in bytes for each row and word
    int is_cold;       // c and the addend are not in the cache yet
} ScaledPanel;

// Float weights, [depth, width], on their way into a panel.
typedef struct {
    float *values;  // with room for a depth rounded up to ROTATED
    int64_t depth, block;
    int width;
} FloatPanel;

typedef struct {
    // True if a row holds an infinity, which `multiply` must then be told.
    int (*quantise_rows)(const RowBlock *);
    void (*multiply)(const ScaledPanel *);
    // Divides row k by divisors[k], and rounds. The values are overwritten.
    void (*quantise_weights)(const FloatPanel *, const float *divisors, int32_t *words,
                             float *column_scales);
    int zero_point;  // of the activations, which are unsigned unless this is 0
} ScaledKernels;

typedef struct {
    int lanes, max_vectors, tile_rows;
    int int16_gains, int8_gains;  // over float32, with these instructions
    // Adds to energies[k] the squares of row k, with each column's peak taken as 1. False if a
    // weight is not finite, or so large that scales could overflow.
    int (*add_energies)(const FloatPanel *, float *energies);
    ScaledKernels int16, int8;
} ScaledGemmOps;

DECLARE_TARGETS(ScaledGemmOps, scaled_gemm)
