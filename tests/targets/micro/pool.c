#include "micro/pool.h"

#include "harness.h"

enum { MAX_FLOAT, AVERAGE, L1_NORM, L2_NORM, MAX_UINT8, MAX_INT8, KINDS };

static double element(const void *x, int64_t i, int kind) {
    if (kind < MAX_UINT8) return ((const float *)x)[i];
    return kind == MAX_INT8 ? ((const int8_t *)x)[i] : ((const uint8_t *)x)[i];
}

static void test_pool(const PoolOps *ops, int kind, int channels) {
    start_case("pool %d of %d channels", kind, channels);
    PoolRun run = {
        .row_count = pick(1, 3),
        .taps = pick(1, 3),
        .tap_step = pick(1, 2) * channels,
        .pixels = pick(1, 5),
        .pixel_step = pick(1, 2) * channels,
        .channels = channels,
        .scale = 0.3f,
    };
    const int64_t line =
        (run.pixels - 1) * run.pixel_step + (run.taps - 1) * run.tap_step + channels;
    run.rows = (const int64_t[]){0, line, 2 * line};
    run.x =
        kind < MAX_UINT8 ? random_floats(run.row_count * line) : random_bytes(run.row_count * line);
    run.y = random_bytes(run.pixels * channels * (kind < MAX_UINT8 ? 4 : 1));
    (PoolFunction[]){ops->max_float, ops->average,   ops->l1_norm,
                     ops->l2_norm,   ops->max_uint8, ops->max_int8}[kind](&run);
    EACH (p, run.pixels)
        EACH (c, channels) {
            double largest = -INFINITY, sum = 0, sizes = 0, squares = 0;
            EACH (r, run.row_count)
                EACH (k, run.taps) {
                    const double v =
                        element(run.x, r * line + p * run.pixel_step + k * run.tap_step + c, kind);
                    largest = fmax(largest, v), sum += v, sizes += fabs(v), squares += v * v;
                }
            const double want[] = {largest,       sum * run.scale, sizes,
                                   sqrt(squares), largest,         largest};
            expect_near(element(run.y, p * channels + c, kind), want[kind], 1e-6);
        }
}

static void test_doubles(const PoolOps *ops, int channels) {
    start_case("maxima of %d channels of doubles", channels);
    const double *x = as_doubles(random_floats(8 * channels), 8 * channels);
    double *y = random_bytes(16 * channels);
    const int64_t rows[] = {0, 4 * channels};
    ops->max_double(&(PoolRun){x, y, rows, 2, 2, channels, 2, 2 * channels, channels});
    EACH (i, 2 * channels) {
        const double *first = x + i / channels * channels + i;
        EXPECT(y[i] == fmax(fmax(first[0], first[channels]),
                            fmax(first[4 * channels], first[5 * channels])));
    }
}

static void test_lrn(const PoolOps *ops, int channels, float beta) {
    start_case("LRN of %d channels, beta %g", channels, beta);
    const int pixels = pick(1, 3), before = pick(0, 2), after = before + pick(0, 1);
    const LrnForm form = {channels, before, after, 1.5f, 0.2f, beta};
    float *x = random_floats(pixels * channels), *y = random_floats(pixels * channels);
    ops->lrn(&form, x, y, pixels, random_floats(before + pixels * (channels + after) + 16));
    EACH (p, pixels)
        EACH (c, channels) {
            double sum = 0;
            EACH (k, channels)
                if (k >= c - before && k <= c + after) sum += pow(x[p * channels + k], 2);
            expect_near(y[p * channels + c],
                        x[p * channels + c] / pow(form.bias + form.scale * sum, beta), 1e-6);
        }
}

void test_target(Isa isa) {
    EACH (c, LONGEST) {
        EACH (kind, KINDS) test_pool(pool_for(isa), kind, c + 1);
        test_doubles(pool_for(isa), c + 1);
        EACH (quarters, 4) test_lrn(pool_for(isa), c + 1, (quarters + 1) / 4.0f);
    }
}
