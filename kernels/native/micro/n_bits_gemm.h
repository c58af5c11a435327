// Products with weights of 4 or 8 bits that have a scale for each block along the depth.
//
// Weights come in panels two vectors wide. For each block a panel has its scales, then how far its
// zero points (if any) lie from the middle value, then a 32-bit word for each column in each step.
#pragma once
#include "../epilogue.h"
#include "../targets.h"

typedef enum { FACTORS_FLOAT32, FACTORS_FLOAT16, FACTORS_BFLOAT16 } FactorType;

// What precedes each block of activations that were quantised to int8.
typedef struct {
    float scale;
    float scaled_start;  // takes `start`'s constant part off again
    float scaled_sum;    // of the block's quantised values, negated
    int32_t start;       // of the integer sums: it takes off the weights' middle value
} BlockHeader;

typedef struct {
    int bits, block, has_zeros;
    FactorType factors;
    int64_t depth, blocks, columns;
    int64_t header_size, panel_size;  // in bytes: before a block's words, and of a whole panel
    // If set, a weight of 4 bits picks one of the levels, and only floats can be multiplied by it.
    int has_levels;
    float levels[16];
} NBitsLayout;

typedef struct {
    NBitsLayout layout;
    const char *x;      // floats, or quantised blocks
    int64_t x_stride;   // in bytes
    const float *bias;  // readable to the end of the last panel
    const Epilogue *epilogue;
    float *y;
    int deterministic;  // a row is summed in the same order however many there are
} NBitsProduct;

typedef struct {
    int panel_width, tile_rows;
    int integer_bits;   // the widest weights that `multiply_quantised` takes; 0 if there is none
    int integer_block;  // and its longest block
    void (*quantise)(const float *x, int64_t depth, char *y, int block, int bits);
    // These write `rows` rows of one panel's columns. `scratch` has room for twice the panel.
    void (*multiply_quantised)(const NBitsProduct *, const char *panel, int64_t row, int64_t rows,
                               int64_t column, char *scratch);
    // The depth must be a multiple of 8.
    void (*multiply_floats)(const NBitsProduct *, const char *panel, int64_t row, int64_t rows,
                            int64_t column, char *scratch);
    // Writes the first `columns` of a panel as floats, with rows `stride` apart.
    void (*expand)(const NBitsLayout *, const char *panel, float *y, int64_t stride,
                   int64_t columns);
} NBitsGemmOps;

DECLARE_TARGETS(NBitsGemmOps, n_bits_gemm)
