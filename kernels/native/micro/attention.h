// softmax(Q K^T) V for a block of queries that share their keys and values, and rotary embedding.
// A `stride` leads to the next row and a `step` to the next element of a row, both in elements.
#pragma once
#include "targets.h"

enum { ATTENTION_ROWS = 64, ATTENTION_KEYS = 64, ATTENTION_MASKS = 3, ATTENTION_PADDING = 16 };
enum { ATTENTION_UPCOMING = 3, LINE_FLOATS = 16 };

// Which rows of weights become zeros, where the arithmetic gives NaN.
enum { ZERO_NO_ROWS, ZERO_HIDDEN_ROWS, ZERO_NAN_ROWS };

// How keys or values are stored. All but float32 are widened a few rows at a time, in cache.
enum { STORED_FLOAT32, STORED_FLOAT16, STORED_BFLOAT16, STORED_INT8 };

// A row's softmax: its largest score, and the sum of its weights relative to that.
typedef struct {
    float peak, total;
} RowSoftmax;

// A float mask is added to the scores. Where a boolean one differs from `keeps`, `fill` is added to
// the score, or `replaces` it.
typedef struct {
    int is_boolean, keeps, replaces;
    float fill;
} MaskRule;

typedef struct {
    MaskRule rule;
    int64_t step;
    const void *rows[ATTENTION_ROWS];
} AttentionMask;

// Rows that a later block will read, for this one to fetch from memory while it multiplies.
typedef struct {
    const float *first;
    int64_t stride, rows, width;
} Upcoming;

// How far the block has come in fetching what is upcoming: it goes down one column at a time.
typedef struct {
    const Upcoming *part, *end;
    int64_t row, column;
} Fetcher;

typedef struct {
    int rows, mask_count, upcoming_count, zeroed_rows;
    float scale, softcap;
    int64_t depth, value_depth;
    const void *keys, *values;
    int key_format, value_format;
    int64_t key_stride, key_step, value_stride, value_step, query_step, output_step;
    const float *queries[ATTENTION_ROWS];
    float *outputs[ATTENTION_ROWS];
    int64_t first[ATTENTION_ROWS], end[ATTENTION_ROWS];  // the keys that each row may see
    float sinks[ATTENTION_ROWS];                         // a score without a value, or -infinity
    AttentionMask masks[ATTENTION_MASKS];
    Upcoming upcoming[ATTENTION_UPCOMING];
    RowSoftmax *softmax;  // if set, receives each row's, for joining blocks that share out the keys
    // If set, a tile multiplies through these, with the memory that their header describes.
    const struct TileProducts *products;
    char *staged;
} AttentionBlock;

// Another way to compute a tile's two products. The functions that return an int say whether they
// did the work. `key` starts a run of ATTENTION_KEYS. Queries, scores, weights and sums are laid
// out as in `attend_tile`, with rows of `vectors` vectors.
typedef struct TileProducts {
    // To be called when the block's memory holds other keys or values than the block's, or nothing.
    void (*start_head)(const AttentionBlock *, int64_t keys);
    int (*take_queries)(const AttentionBlock *, const float *queries, int vectors);
    int (*score)(const AttentionBlock *, int64_t key, int count, int vectors, float *scores,
                 float *scratch, Fetcher *);
    // sums = sums * carry + weights values; without a carry, the sums are overwritten.
    int (*mix)(const AttentionBlock *, int64_t key, int count, int vectors, float *weights,
               float *sums, const float *carry, float *scratch, Fetcher *);
} TileProducts;

// Both kernels need this many floats of aligned scratch space. The last are for widened rows.
static inline int64_t attention_widened(int64_t depth, int64_t value_depth) {
    return (depth > value_depth ? depth : value_depth) * ATTENTION_KEYS;
}

static inline int64_t attention_scratch(int64_t depth, int64_t value_depth) {
    return (depth + value_depth + 2 * ATTENTION_PADDING + ATTENTION_KEYS) * ATTENTION_ROWS +
           attention_widened(depth, value_depth);
}

typedef struct {
    int lanes, tile_rows, few_rows;
    // Up to `tile_rows` rows, one to a lane: bound by arithmetic.
    void (*attend_tile)(const AttentionBlock *, float *scratch);
    // Up to `few_rows` rows, with every step 1: bound by reading the keys and values once.
    void (*attend_few)(const AttentionBlock *, float *scratch);
    // Turns `pairs` pairs, which are neighbours or else half a row apart. The tables have an entry
    // for each pair, or if `doubled` are laid out like x.
    void (*rotate)(float *y, const float *x, const float *cos, const float *sin, int64_t pairs,
                   int doubled, int interleaved);
} AttentionOps;

DECLARE_TARGETS(AttentionOps, attention)
