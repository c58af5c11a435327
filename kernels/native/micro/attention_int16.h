// The two products of an attention tile, in int16. Scores and sums stay floats, as does the
// softmax.
//
// Each query, key and value has a scale of its own, so a hidden one cannot affect the result. A
// value's scale is moved into its weights, which are then scaled for each query and run of keys.
// Keys and values are rounded ATTENTION_KEYS at a time, when first needed, and kept for the head's
// other tiles. A run that holds NaN, infinity or extreme sizes is left to the float products.
#pragma once
#include "../targets.h"
#include "attention.h"

enum { INT16_MAX_DEPTH = 4096 };  // beyond it, rounding could take a norm past its limit

// Words hold pairs: along the depth for queries and keys, along the keys for weights and values.
static inline int64_t int16_row_words(int64_t depth) { return (depth + 31) / 32 * 16; }
static inline int64_t int16_pair_words(int64_t value_depth) { return (value_depth + 15) / 16 * 16; }

// One run of keys, followed by the words of its keys and then those of its values.
typedef struct {
    float key_scales[ATTENTION_KEYS], value_scales[ATTENTION_KEYS];
    int key_count, value_count;  // how many are rounded; -1 if they cannot be
    int padding[14];
} Int16Run;

// A worker's memory: this, then a tile's rounded queries, then the runs.
typedef struct {
    float query_scales[ATTENTION_ROWS];
    int32_t weights[ATTENTION_KEYS / 2 * ATTENTION_ROWS];
} Int16Tile;

static inline int64_t int16_run_bytes(int64_t depth, int64_t value_depth) {
    return (int64_t)sizeof(Int16Run) +
           4 * ATTENTION_KEYS * (int16_row_words(depth) + int16_pair_words(value_depth) / 2);
}

static inline int64_t int16_tile_bytes(int64_t depth) {
    return (int64_t)sizeof(Int16Tile) + 4 * ATTENTION_ROWS * int16_row_words(depth);
}

DECLARE_TARGETS(TileProducts, attention_int16)
