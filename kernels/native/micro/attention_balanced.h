// The two products of an attention tile by Winograd's inner product, for CPUs with idle adders.
//
// inner_product.h explains the method. It needs operands of like size, so each head's keys and
// values are scaled by powers of two once, and kept for all its tiles. Every query must see every
// key: the rounding error then comes only from operands that count.
#pragma once
#include "attention.h"

// A worker's memory starts with this. The arrays that `balanced_bytes` counts follow it.
typedef struct {
    float query_scales[ATTENTION_ROWS], query_terms[ATTENTION_ROWS];
    int64_t keys;
    float key_scale, largest_key;  // the norm of that; 0 if the keys cannot be balanced
    int has_values;
    int padding[11];
} BalancedHead;

static inline int64_t whole_lines(int64_t floats) { return (floats + 15) / 16 * 16; }

static inline int64_t balanced_bytes(int64_t keys, int64_t depth, int64_t value_depth) {
    const int64_t runs = (keys + ATTENTION_KEYS - 1) / ATTENTION_KEYS;
    const int64_t key_part = whole_lines(depth) * (ATTENTION_ROWS + 1 + keys) + whole_lines(keys);
    return (int64_t)sizeof(BalancedHead) +
           4 * (key_part + whole_lines(value_depth) * (1 + runs + keys));
}

DECLARE_TARGETS(TileProducts, attention_balanced)
