// The register tile of attention's two products. With WORDS_OF_INT16, each element of an operand
// is a word of two int16, and sums are exact until they are rescaled.
#pragma once
#include "attention_rows.h"

enum { TILE_VECTORS = REGISTERS / 8, TILE_HEIGHT = 6 };

#ifdef WORDS_OF_INT16
typedef vi Lanes;
#define spread vi_spread
#define load_lanes vi_load
#define MULTIPLY_ADD(a, b, sum) vi_dot_pairs(sum, a, b)
#else
typedef vf Lanes;
#define spread(p) vf_set(*(p))
#define load_lanes vf_load
#define MULTIPLY_ADD vf_fma
#endif

// Each may be NULL, but int16 needs `lane_scales`.
typedef struct {
    const float *carry;  // the result gains the old c times this, lane by lane
    const float *lane_scales, *row_scales;
} Rescaling;

INLINE void add_products(const int height, const int vectors, Lanes sums[][TILE_VECTORS],
                         const float *a, int64_t stride, const float *b) {
    Lanes row[TILE_VECTORS];
    UNROLLED_FOR (int v = 0; v < vectors; v++) row[v] = load_lanes(b + v * LANES);
    UNROLLED_FOR (int i = 0; i < height; i++) {
        Lanes factor = spread(a + i * stride);
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[i][v] = MULTIPLY_ADD(factor, row[v], sums[i][v]);
    }
}

// c = a b, rescaled. Rows of b and c are `vectors` vectors long.
INLINE void tile(const int height, const int vectors, float *c, const float *a, int64_t stride,
                 int64_t step, const float *b, int64_t depth, Rescaling rescaling,
                 Fetcher *fetcher) {
    const int width = vectors * LANES;
    const float *line = NULL, *end = b + depth * width;
    int64_t gap = 0, lines = take_lines(fetcher, depth / 2, &line, &gap);
    Lanes sums[TILE_HEIGHT][TILE_VECTORS];
    UNROLLED_FOR (int i = 0; i < height; i++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) sums[i][v] = (Lanes){0};
    for (; lines > 0; lines--, line += gap) {
        __builtin_prefetch(line, 0, 2);
        UNROLLED_FOR (int k = 0; k < 2; k++, a += step, b += width)
            add_products(height, vectors, sums, a, stride, b);
    }
    for (; b < end; a += step, b += width) add_products(height, vectors, sums, a, stride, b);
#define EACH_RESULT                           \
    UNROLLED_FOR (int i = 0; i < height; i++) \
        UNROLLED_FOR (int v = 0; v < vectors; v++)
    vf results[TILE_HEIGHT][TILE_VECTORS];
#ifdef WORDS_OF_INT16
    EACH_RESULT results[i][v] =
        vf_from_int(vi_settled(sums[i][v])) * vf_load(rescaling.lane_scales + v * LANES);
    if (rescaling.row_scales) EACH_RESULT results[i][v] *= rescaling.row_scales[i];
#else
    EACH_RESULT results[i][v] = sums[i][v];
#endif
    if (rescaling.carry)
        EACH_RESULT results[i][v] = vf_fma(vf_load(c + (i * vectors + v) * LANES),
                                           vf_load(rescaling.carry + v * LANES), results[i][v]);
    EACH_RESULT vf_store(c + (i * vectors + v) * LANES, results[i][v]);
}

INLINE void tiles(const int vectors, int64_t height, float *c, const float *a, int64_t stride,
                  int64_t step, const float *b, int64_t depth, Rescaling rescaling,
                  Fetcher *fetcher) {
#define TAKE(n)                                                                      \
    tile(n, vectors, c, a, stride, step, b, depth, rescaling, fetcher), height -= n, \
        a += n * stride, c += n * vectors * LANES,                                   \
        rescaling.row_scales = rescaling.row_scales ? rescaling.row_scales + n : NULL
    // Two tiles of four beat one of six and one of two, which has too few sums to hide latency.
    while (height >= TILE_HEIGHT && height != 8) TAKE(TILE_HEIGHT);
    while (height >= 4) TAKE(4);
    if (height == 3) TAKE(3);
    while (height) TAKE(1);
#undef TAKE
}

#define FOR_WIDTH(function, vectors, ...)                                  \
    if (vectors == 1) function(1, __VA_ARGS__);                            \
    else if (vectors == TILE_VECTORS) function(TILE_VECTORS, __VA_ARGS__); \
    else if (TILE_VECTORS > 2 && vectors == 2) function(2, __VA_ARGS__);   \
    else if (TILE_VECTORS > 2) function(3, __VA_ARGS__)

OUTLINE void multiply(int vectors, int64_t height, float *c, const float *a, int64_t stride,
                      int64_t step, const float *b, int64_t depth, Rescaling rescaling,
                      Fetcher *fetcher) {
    FOR_WIDTH(tiles, vectors, height, c, a, stride, step, b, depth, rescaling, fetcher);
}
