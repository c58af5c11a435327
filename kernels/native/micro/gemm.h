// The register tile behind every float32 product and convolution.
#pragma once
#include "targets.h"

// How packed weights are stored. The narrow formats are used only where they lose nothing.
typedef enum { FORMAT_FLOAT32, FORMAT_BFLOAT16, FORMAT_FLOAT16 } Format;

// What will be needed soon. Tiles fetch it into the L2 cache a little with every step, so that the
// wait for memory hides behind their arithmetic.
enum { MAX_RANGES = 4 };
typedef struct {
    const char *next[MAX_RANGES];
    int64_t left[MAX_RANGES];
    int count;   // the last range is fetched first
    float pace;  // bytes for each row and step of the depth
} Lookahead;

// c[rows, columns] = clamp(a[rows, taps * depth] b * scales + bias + addend)
typedef struct {
    // Row r of a is at a + r * a_stride or, if there is a table, in `taps` pieces: piece t is at
    // table[t * rows + r] + a_offset.
    const float *a;
    const float *const *table;
    int64_t a_stride, a_offset, taps, depth;
    const void *b;  // [taps * depth, width], where width is `columns` rounded up to whole vectors
    Format format;
    int columns;  // at most a tile's width
    int64_t rows;
    float *c;
    int64_t c_stride;
    const float *scales;  // or NULL; one for each of the `width` columns
    const float *bias;    // or NULL
    const float *addend;  // or NULL; laid out like c, which it may be
    float low, high;
    Lookahead *ahead;
    int is_cold;      // b comes from memory
    int has_streams;  // if so and it is used only once, it is read in several places at a time
    int in_order;     // each sum is taken in the order of the depth, however few the rows are
} Panel;

typedef struct {
    int lanes, max_vectors, tile_rows;
    void (*panel)(const Panel *);  // narrow formats: a full-width panel, and at most tile_rows rows
    void (*column)(const Panel *);  // for one column, with b of width 1
    void (*widen)(float *to, const uint16_t *from, int64_t count, Format);
    void (*narrow)(uint16_t *to, const float *from, int64_t count, Format);
    int (*is_exact)(const float *values, int64_t count, Format);
    // Copies from[k * k_stride + n * n_stride] to to[k * width + n], with zeros beyond `columns`.
    // Source rows that run over (channel, tap) are reordered to run over (tap, channel).
    void (*pack)(float *to, int width, const float *from, int64_t k_stride, int64_t n_stride,
                 int64_t depth, int columns, int64_t taps);
    // Does `count` independent multiply-adds per lane, to measure the core's peak.
    float (*spin)(int64_t count);
} GemmOps;

DECLARE_TARGETS(GemmOps, gemm)

// The same tile where each 32-bit element of a and b is a pair of bfloat16, and sums are float32.
typedef struct {
    void (*panel)(const Panel *);
    void (*round)(uint16_t *to, const float *from, int64_t count);
} Bfloat16Ops;

// Without the CPU's instructions the arithmetic is emulated: slowly, but so that it can be tested.
DECLARE_TARGETS(Bfloat16Ops, gemm_bfloat16)
