#include "micro/attention.h"

#include "float16.h"
#include "harness.h"

enum { MOST_KEYS = 2 * ATTENTION_KEYS + 20 };

static void add_mask(AttentionBlock *b, int keys) {
    AttentionMask *mask = &b->masks[b->mask_count++];
    const int is_boolean = pick(0, 1), row_stride = pick(0, 1) * keys;
    const int size = (b->rows - 1) * row_stride + keys, hidden_from = pick(0, 2 * keys),
              is_speckled = pick(0, 1);
    mask->rule = (MaskRule){is_boolean, pick(0, 1), pick(0, 1), pick(0, 1) ? -INFINITY : -2},
    mask->step = 1;
    mask->rule.replaces &= is_boolean;
    uint8_t *flags = random_bytes(size);
    float *terms = random_floats(size);
    EACH (i, size) {
        const int hides = i % keys >= hidden_from || (is_speckled && flags[i] < 64);
        flags[i] = hides != mask->rule.keeps, terms[i] = hides ? -INFINITY : terms[i] * is_speckled;
    }
    EACH (r, b->rows)
        mask->rows[r] = is_boolean ? (void *)(flags + r * row_stride) : terms + r * row_stride;
}

static const void *random_stored(int format, int count) {
    float *floats = random_floats(count);
    if (format == STORED_FLOAT32) return floats;
    void *stored = random_bytes(format == STORED_INT8 ? count : 2 * count);
    EACH (i, count) {
        if (format == STORED_INT8) ((int8_t *)stored)[i] = pick(-2, 2);
        else if (format == STORED_FLOAT16) ((uint16_t *)stored)[i] = float_to_float16(floats[i]);
        else ((uint16_t *)stored)[i] = float_to_bfloat16(floats[i]);
    }
    return stored;
}

static double stored_at(const void *stored, int format, int64_t index) {
    if (format == STORED_FLOAT32) return ((const float *)stored)[index];
    if (format == STORED_INT8) return ((const int8_t *)stored)[index];
    const uint16_t half = ((const uint16_t *)stored)[index];
    return format == STORED_FLOAT16 ? float16_to_float(half) : bfloat16_to_float(half);
}

static double score_of(const AttentionBlock *b, int row, int key) {
    double score = 0;
    EACH (d, b->depth)
        score += (double)b->queries[row][d * b->query_step] *
                 stored_at(b->keys, b->key_format, key * b->key_stride + d * b->key_step);
    score *= b->scale;
    if (b->softcap) score = tanh(score / b->softcap) * b->softcap;
    EACH (m, b->mask_count) {
        const MaskRule rule = b->masks[m].rule;
        const void *entries = b->masks[m].rows[row];
        if (!rule.is_boolean) score += ((const float *)entries)[key];
        else if (((const uint8_t *)entries)[key] != rule.keeps)
            score = rule.replaces ? rule.fill : score + rule.fill;
    }
    return score;
}

static void expect_row(const AttentionBlock *b, int row) {
    double weights[MOST_KEYS], total = exp(b->sinks[row]);
    for (int k = b->first[row]; k < b->end[row]; k++)
        total += weights[k] = exp(score_of(b, row, k));
    if (total) expect_near(b->softmax[row].total * exp(b->softmax[row].peak) / total, 1, 1e-5);
    EACH (d, b->value_depth) {
        double sum = 0;
        for (int k = b->first[row]; k < b->end[row]; k++)
            sum += weights[k] *
                   stored_at(b->values, b->value_format, k * b->value_stride + d * b->value_step);
        expect_near(b->outputs[row][d * b->output_step], total ? sum / total : 0, 1e-5);
    }
}

static void test_block(const AttentionOps *ops, int is_tile, int rows, int depth) {
    const int keys = pick(1, pick(0, 1) ? 20 : MOST_KEYS),
              value_depth = pick(0, 1) ? depth : pick(1, 35);
    const int is_strided = is_tile && pick(0, 1), is_windowed = pick(0, 1);
    start_case("tile %d, %d rows, %d keys, depths %d and %d, strided %d", is_tile, rows, keys,
               depth, value_depth, is_strided);
    const int key_format = pick(0, 1) * pick(1, 3), value_format = pick(0, 1) * pick(1, 3);
    RowSoftmax softmax[ATTENTION_ROWS];
    AttentionBlock b = {
        .softmax = softmax,
        .rows = rows,
        .zeroed_rows = ZERO_HIDDEN_ROWS,
        .scale = 0.4f,
        .softcap = pick(0, 3) ? 0 : 2,
        .depth = depth,
        .value_depth = value_depth,
        .keys = random_stored(key_format, keys * depth),
        .values = random_stored(value_format, keys * value_depth),
        .key_format = key_format,
        .value_format = value_format,
        .key_stride = is_strided ? 1 : depth,
        .key_step = is_strided ? keys : 1,
        .value_stride = is_strided ? 1 : value_depth,
        .value_step = is_strided ? keys : 1,
        .query_step = is_strided ? rows : 1,
        .output_step = is_strided ? rows : 1,
    };
    float *queries = random_floats(rows * depth), *outputs = random_floats(rows * value_depth);
    EACH (r, rows) {
        b.queries[r] = queries + r * (is_strided ? 1 : depth),
        b.outputs[r] = outputs + r * (is_strided ? 1 : value_depth);
        b.first[r] = is_windowed ? pick(0, keys - 1) : 0,
        b.end[r] = is_windowed ? pick(b.first[r] + 1, keys) : keys;
        b.sinks[r] = pick(0, 3) ? -INFINITY : uniform(-1, 1);
    }
    for (int masks = pick(0, 2); masks; masks--) add_mask(&b, keys);
    (is_tile ? ops->attend_tile : ops->attend_few)(
        &b, random_bytes(4 * attention_scratch(depth, value_depth)));
    EACH (r, rows) expect_row(&b, r);
}

static void test_rotate(const AttentionOps *ops, int pairs, int doubled, int interleaved) {
    start_case("rotate %d pairs, doubled %d, interleaved %d", pairs, doubled, interleaved);
    float *x = random_floats(2 * pairs), *y = random_floats(2 * pairs);
    const float *cosines = random_floats(pairs << doubled),
                *sines = random_floats(pairs << doubled);
    ops->rotate(y, x, cosines, sines, pairs, doubled, interleaved);
    EACH (i, pairs) {
        const int a = interleaved ? 2 * i : i, b = interleaved ? a + 1 : a + pairs;
        expect_near(y[a],
                    (double)x[a] * cosines[doubled ? a : i] - (double)x[b] * sines[doubled ? a : i],
                    1e-6);
        expect_near(y[b],
                    (double)x[b] * cosines[doubled ? b : i] + (double)x[a] * sines[doubled ? b : i],
                    1e-6);
    }
}

void test_target(Isa isa) {
    const AttentionOps *ops = attention_for(isa);
    EACH (r, ops->tile_rows)
        EACH (repeat, 3) test_block(ops, 1, r + 1, pick(1, 35));
    EACH (d, LONGEST)
        test_block(ops, 1, pick(1, ops->tile_rows), d + 1),
            test_block(ops, 0, pick(1, ops->few_rows), d + 1);
    EACH (repeat, 60) test_block(ops, 0, pick(1, ops->few_rows), 16 * pick(1, 5));
    EACH (i, 35)
        EACH (doubled, 2)
            EACH (interleaved, 2) test_rotate(ops, i + 1, doubled, interleaved);
}
