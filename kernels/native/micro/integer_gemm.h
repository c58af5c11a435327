// Exact products of 8-bit activations and packed 8-bit weights, for matrices and convolutions.
//
// A row of activations is a base pointer and a list of offsets from it, at each of which lies a run
// of adjacent values. Weights come in panels of `panel_width` columns (the last a multiple of
// `lanes`), with a 32-bit word for each column in each step along a run. A word holds four int8, or
// two int16 on targets that do not multiply bytes; activations are then widened too.
#pragma once
#include "../epilogue.h"
#include "../targets.h"
#include "../quant_range.h"

// A panel with an excess reads runs in pieces of EXCESS_WINDOW bytes. For each such piece of each
// column, whole vectors of them, it takes at most EXCESS_ROOM bytes.
enum { EXCESS_WINDOW = 16, EXCESS_ROOM = 64 };

typedef enum { OUTPUT_SUMS, OUTPUT_FLOATS, OUTPUT_BYTES } IntegerOutput;

// What all blocks of one product share.
typedef struct {
    const int64_t *runs;  // in bytes
    int64_t run_count, run_steps;
    int depthwise;  // then a run has an unsigned byte for each column, and a word is one int32
    int in_pairs;   // words hold two int16 even if `value_size` is 1: see pack_quickly
    int32_t x_zero;
    float x_scale;
    // For each column, and readable for a panel's width beyond the last:
    const int32_t *weight_sums;   // with the zero point taken off each weight
    const int32_t *weight_zeros;  // or NULL
    const float *scales, *bias;
    IntegerOutput output;
    void *y;
    int64_t columns;
    const Epilogue *epilogue;  // of floats, or NULL
    QuantRange bounds;         // of bytes
    const uint8_t *residual;   // added to the bytes as `sum` says, unless NULL
    ByteSum sum;
} IntegerProduct;

// Some rows times one panel.
typedef struct {
    const uint8_t *const *x;
    int64_t shift;      // added to each of those pointers
    int32_t *row_sums;  // needed with weight_zeros
    const char *panel;
    int64_t panel_size;  // in bytes; the next panel follows
    int64_t row, rows, column, columns;
} IntegerBlock;

// For a 3x3 convolution as 36 products. A block's rows are then Winograd tiles of 6x6 unsigned
// pixels, each giving 4x4 outputs, and a panel has the pairs of int16 for one position after
// another.
typedef struct {
    int64_t channels, line_stride;  // of the input
    int64_t height, width;          // of the output
    int64_t position_size;  // in bytes: a Winograd tile's transformed channels, in whole vectors
    uint8_t *inputs;        // room for 36 of those for each Winograd tile of a block,
    void *products;         // and for 36 int32 for each Winograd tile and column of a panel
} Winograd;

// The weights of one panel, as they were given.
typedef struct {
    const uint8_t *weights;
    int64_t k_stride, n_stride;  // along the runs, which follow each other, and along the columns
    int64_t columns, run_count, run_length;
    int flip;              // 0x80 for uint8, which makes them int8
    const int32_t *zeros;  // likewise flipped, and readable for a panel's width
} PanelSource;

typedef struct {
    int lanes, panel_width, tile_rows;
    int value_size;  // in bytes
    int signed_x;    // whether activations must be int8 rather than unsigned
    int has_byte_dot;
    void (*multiply)(const IntegerProduct *, const IntegerBlock *);
    void (*transform_tiles)(const Winograd *, const IntegerBlock *);
    void (*multiply_winograd)(const IntegerProduct *, const Winograd *, const IntegerBlock *);
    // Each byte xor `flip`, written with `size` bytes.
    void (*convert)(const uint8_t *x, uint8_t *y, int64_t n, int flip, int size);
    void (*fill)(uint8_t *y, int64_t n, int value, int size);
    // Sets the block's row sums. It reads each run in whole vectors.
    void (*sum_rows)(const IntegerProduct *, const IntegerBlock *, int64_t run_length);
    // If this is not NULL, it must make the dense panels: see integer_excess.h. It takes weights as
    // [columns, runs, values] from -255 to 255, and returns the panel's size.
    int64_t (*pack_with_excess)(const int16_t *weights, int64_t columns, int64_t run_count,
                                int64_t run_length, char *panel);
    // For weights that are used once. It also writes `weight_sums`. Without a byte dot product, the
    // panel is `in_pairs`, and has the zero points taken off.
    void (*pack_quickly)(const PanelSource *source, char *panel, int32_t *sums);
} IntegerGemmOps;

DECLARE_TARGETS(IntegerGemmOps, integer_gemm)
