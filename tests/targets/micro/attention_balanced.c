// A whole tile through these products, against float64.
#include "micro/attention_balanced.h"

#include "harness.h"

enum { ORDINARY, TINY_VALUES, LARGE_QUERY, OUTLYING_VALUE, NAN_KEY, KINDS };

static void check_row(const AttentionBlock *b, int keys, int row, double size) {
    const float *key_rows = b->keys, *value_rows = b->values;
    double weights[3 * ATTENTION_KEYS], peak = -INFINITY, total = 0;
    EACH (j, keys) {
        weights[j] = 0;
        EACH (d, b->depth) weights[j] += b->queries[row][d] * (double)key_rows[j * b->depth + d];
        weights[j] *= b->scale, peak = fmax(peak, weights[j]);
    }
    EACH (j, keys) total += weights[j] = exp(weights[j] - peak);
    EACH (d, b->value_depth) {
        double sum = 0;
        EACH (j, keys) sum += weights[j] * value_rows[j * b->value_depth + d];
        expect_within(b->outputs[row][d], sum / total, 1e-5 * size);
    }
}

static void test_tile(Isa isa, int depth, int kind) {
    const AttentionOps *ops = attention_for(isa);
    const int rows = ops->tile_rows - pick(0, 2 * ops->lanes - 1);
    const int keys = pick(9, 3 * ATTENTION_KEYS), value_depth = pick(8, 40);
    start_case("%d rows, %d keys, depths %d and %d, kind %d", rows, keys, depth, value_depth, kind);
    float *queries = random_floats(rows * depth), *outputs = random_floats(rows * value_depth);
    float *key_rows = random_floats(keys * depth), *value_rows = random_floats(keys * value_depth);
    const float size = kind == TINY_VALUES ? 1e-6f : 1;
    EACH (i, keys * value_depth) value_rows[i] *= size;
    if (kind == LARGE_QUERY) queries[0] = 1e6f;
    if (kind == NAN_KEY) key_rows[keys * depth - 1] = NAN;
    if (kind == OUTLYING_VALUE) {  // which no query heeds
        EACH (row, rows) queries[row * depth] = 1;
        key_rows[0] = -160, value_rows[0] = 1e6f;
    }
    AttentionBlock block = {.rows = rows,
                            .scale = 0.25f,
                            .depth = depth,
                            .value_depth = value_depth,
                            .keys = key_rows,
                            .values = value_rows,
                            .key_stride = depth,
                            .value_stride = value_depth,
                            .key_step = 1,
                            .value_step = 1,
                            .query_step = 1,
                            .output_step = 1,
                            .products = attention_balanced_for(isa),
                            .staged = random_bytes(balanced_bytes(keys, depth, value_depth))};
    EACH (row, rows) {
        block.queries[row] = queries + row * depth;
        block.outputs[row] = outputs + row * value_depth;
        block.end[row] = keys, block.sinks[row] = -INFINITY;
    }
    block.products->start_head(&block, keys);
    const BalancedHead *head = (const BalancedHead *)block.staged;
    EXPECT((head->largest_key > 0) == (kind != NAN_KEY));
    EXPECT(head->has_values == (kind != OUTLYING_VALUE));
    ops->attend_tile(&block, random_floats(attention_scratch(depth, value_depth)));
    EACH (row, rows) check_row(&block, keys, row, kind == OUTLYING_VALUE ? 10 : size);
}

void test_target(Isa isa) {
    EACH (d, 70) test_tile(isa, d + 1, d % 2 ? ORDINARY : d / 2 % KINDS);
}
