// Each product is held exactly against its rounded operands, and loosely against the floats.
#include "micro/attention_int16.h"

#include "harness.h"

typedef struct {
    const TileProducts *ops;
    AttentionBlock block;
    int vectors, width, key, count;
    Int16Run *run;
    float *scratch;
} Case;

static int half_of(const int32_t *word, int64_t index) {
    return (int16_t)(*word >> index % 2 * 16);
}

static void test_scores(const Case *c, int is_finite) {
    const AttentionBlock *b = &c->block;
    const float *queries = random_floats(b->depth * c->width), *keys = b->keys;
    float *scores = random_floats(c->count * c->width);
    Fetcher fetcher = {0};
    EXPECT(c->ops->take_queries(b, queries, c->vectors));
    EXPECT(c->ops->score(b, c->key, c->count, c->vectors, scores, c->scratch, &fetcher) ==
           is_finite);
    const Int16Tile *tile = (const Int16Tile *)b->staged;
    const int32_t *query_words = (const int32_t *)(tile + 1),
                  *key_words = (const int32_t *)(c->run + 1);
    EACH (j, c->count * is_finite)
        EACH (row, c->width) {
            int64_t sum = 0;
            double real = 0;
            EACH (d, b->depth) {
                sum += half_of(query_words + d / 2 * c->width + row, d) *
                       half_of(key_words + j * int16_row_words(b->depth) + d / 2, d);
                real += queries[d * c->width + row] *
                        keys[(c->key + j) * b->key_stride + d * b->key_step];
            }
            const float score = scores[j * c->width + row];
            EXPECT(score == (float)sum * tile->query_scales[row] * c->run->key_scales[j]);
            expect_within(score, real, 5e-5 * b->depth);
        }
}

static void test_mix(const Case *c, int is_finite) {
    const AttentionBlock *b = &c->block;
    const float *values = b->values, *carry = maybe_floats(c->width);
    float *weights = random_floats(c->count * c->width),
          *sums = random_floats(b->value_depth * c->width);
    const int is_flat = pick(0, 1);
    EACH (i, c->count * c->width) weights[i] = is_flat ? 1 : fabsf(weights[i]);
    const double *before = as_doubles(sums, b->value_depth * c->width);
    Fetcher fetcher = {0};
    EXPECT(c->ops->mix(b, c->key, c->count, c->vectors, weights, sums, carry, c->scratch,
                       &fetcher) == is_finite);
    const int32_t *weight_words = ((const Int16Tile *)b->staged)->weights;
    const int32_t *value_words =
        (const int32_t *)(c->run + 1) + ATTENTION_KEYS * int16_row_words(b->depth);
    EACH (row, c->width * is_finite) {
        double squares = 0;
        EACH (j, c->count) squares += pow(weights[j * c->width + row] * c->run->value_scales[j], 2);
        EACH (d, b->value_depth) {
            int64_t sum = 0;
            double real = 0;
            EACH (j, c->count) {
                sum += half_of(weight_words + j / 2 * c->width + row, j) *
                       half_of(value_words + j / 2 * int16_pair_words(b->value_depth) + d, j);
                real += weights[j * c->width + row] *
                        values[(c->key + j) * b->value_stride + d * b->value_step];
            }
            const double carried = entry_or(carry, row, 0) * before[d * c->width + row];
            const double scale = sqrt(squares) / 32700 / 8175;
            expect_near(sums[d * c->width + row], carried + sum * scale, 2e-6);
            expect_within(sums[d * c->width + row], carried + real, 2e-4 * c->count);
        }
    }
}

static void test_run(const TileProducts *ops, int lanes, int vectors, int depth) {
    const int key = pick(0, 1) * ATTENTION_KEYS, count = pick(1, ATTENTION_KEYS),
              keys = key + count;
    const int value_depth = pick(1, 35), is_strided = pick(0, 1), is_finite = pick(0, 5) > 0;
    start_case("%d vectors, %d keys, depths %d and %d", vectors, count, depth, value_depth);
    float *key_rows = random_floats(keys * depth), *value_rows = random_floats(keys * value_depth);
    if (pick(0, 2) == 0)
        EACH (i, keys * value_depth) value_rows[i] = 1;  // with flat weights, the largest sums
    if (!is_finite) key_rows[keys * depth - 1] = INFINITY, value_rows[keys * value_depth - 1] = NAN;
    const int64_t run_bytes = int16_run_bytes(depth, value_depth);
    char *memory = random_bytes(int16_tile_bytes(depth) + (key / ATTENTION_KEYS + 1) * run_bytes);
    Case c = {ops,
              {.depth = depth,
               .value_depth = value_depth,
               .keys = key_rows,
               .values = value_rows,
               .key_stride = is_strided ? 1 : depth,
               .key_step = is_strided ? keys : 1,
               .value_stride = is_strided ? 1 : value_depth,
               .value_step = is_strided ? keys : 1,
               .staged = memory},
              vectors,
              vectors * lanes,
              key,
              count,
              (Int16Run *)(memory + int16_tile_bytes(depth) + key / ATTENTION_KEYS * run_bytes),
              random_floats(attention_scratch(depth, value_depth))};
    ops->start_head(&c.block, keys);
    test_scores(&c, is_finite), test_mix(&c, is_finite);
    c.count = pick(1, count);  // a later tile may see fewer keys of a run that is rounded already
    test_scores(&c, is_finite), test_mix(&c, is_finite);
}

void test_target(Isa isa) {
    const AttentionOps *floats = attention_for(isa);
    EACH (d, 70)
        test_run(attention_int16_for(isa), floats->lanes,
                 1 + d % (floats->tile_rows / floats->lanes), d + 1);
}
