// Keys and values as rows of floats, whatever the type in which they are stored.
#pragma once
#include "../float16.h"
#include "attention_scores.h"

typedef struct {
    const float *first;
    int64_t stride, step;
} FloatRows;

INLINE int stored_size(int format) {
    return format == STORED_FLOAT32 ? 4 : format == STORED_INT8 ? 1 : 2;
}

INLINE float stored_entry(const char *row, int64_t index, int format) {
    if (format == STORED_INT8) return ((const int8_t *)row)[index];
    const uint16_t half = ((const uint16_t *)row)[index];
    return format == STORED_FLOAT16 ? float16_to_float(half) : bfloat16_to_float(half);
}

INLINE vf load_stored(const char *p, const int format) {
    if (format == STORED_FLOAT32) return vf_load((const float *)p);
    if (format == STORED_FLOAT16) return vf_load_float16((const uint16_t *)p);
    if (format == STORED_BFLOAT16) return vf_load_bfloat16((const uint16_t *)p);
#if LANES == 16
    return vf_from_int((vi)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)p)));
#elif LANES == 8
    return vf_from_int((vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p)));
#else
    const int8_t *bytes = (const int8_t *)p;
    return vf_from_int((vi){bytes[0], bytes[1], bytes[2], bytes[3]});
#endif
}

INLINE void widen_rows(const int format, float *restrict to, const char *from, int64_t stride,
                       int64_t step, int64_t count, int64_t depth) {
    const int size = stored_size(format);
    if (step == 1 && stride == depth) depth *= count, count = 1;
    for (; count > 0; count--, to += depth, from += stride * size) {
        int64_t d = 0;
        for (; step == 1 && d + 4 * LANES <= depth; d += 4 * LANES)
            UNROLLED_FOR (int i = 0; i < 4 * LANES; i += LANES)
                vf_store(to + d + i, load_stored(from + (d + i) * size, format));
        for (; step == 1 && d + LANES <= depth; d += LANES)
            vf_store(to + d, load_stored(from + d * size, format));
        for (; d < depth; d++) to[d] = stored_entry(from, d * step, format);
    }
}

// `count` rows from `key` on: where they lie if they are floats, otherwise widened into `space`.
OUTLINE FloatRows float_rows(const void *rows, int format, int64_t stride, int64_t step,
                             int64_t depth, int64_t key, int64_t count, float *space) {
    const char *first = (const char *)rows + key * stride * stored_size(format);
    if (format == STORED_FLOAT32) return (FloatRows){(const float *)first, stride, step};
    if (format == STORED_INT8) widen_rows(STORED_INT8, space, first, stride, step, count, depth);
    else if (format == STORED_FLOAT16)
        widen_rows(STORED_FLOAT16, space, first, stride, step, count, depth);
    else widen_rows(STORED_BFLOAT16, space, first, stride, step, count, depth);
    return (FloatRows){space, depth, 1};
}

INLINE float *widening_space(const AttentionBlock *block, float *scratch) {
    return scratch + attention_scratch(block->depth, block->value_depth) -
           attention_widened(block->depth, block->value_depth);
}

// The keys and the values of a block take turns in the same space.
INLINE FloatRows key_rows(const AttentionBlock *block, int64_t key, int64_t count, float *scratch) {
    return float_rows(block->keys, block->key_format, block->key_stride, block->key_step,
                      block->depth, key, count, widening_space(block, scratch));
}

INLINE FloatRows value_rows(const AttentionBlock *block, int64_t key, int64_t count,
                            float *scratch) {
    return float_rows(block->values, block->value_format, block->value_stride, block->value_step,
                      block->value_depth, key, count, widening_space(block, scratch));
}

// Takes up to `limit` cache lines, `*stride` apart from `*first`, and returns how many.
INLINE int64_t take_lines(Fetcher *fetcher, int64_t limit, const float **first, int64_t *stride) {
    const Upcoming *part = fetcher->part;
    if (part == fetcher->end) return 0;
    int64_t count = least(limit, part->rows - fetcher->row);
    *first = part->first + fetcher->row * part->stride + fetcher->column, *stride = part->stride;
    if ((fetcher->row += count) == part->rows) {
        fetcher->row = 0, fetcher->column += LINE_FLOATS;
        if (fetcher->column >= part->width) fetcher->column = 0, fetcher->part++;
    }
    return count;
}
