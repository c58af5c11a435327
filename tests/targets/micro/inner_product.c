#include "micro/inner_product.h"

#include "float16.h"
#include "panels.h"

static int is_power_of_two(float x) { return x > 0 && (float_bits(x) & 0x7FFFFF) == 0; }

static void test_product(const InnerProductOps *ops, int rows, int columns, int width) {
    const int depth = pick(1, 70);
    start_case("%d x %d x %d", rows, depth, columns);
    Panel p = random_panel(rows, columns, depth, width);
    p.table = NULL, p.taps = 1;
    const double *want = panel_answer(&p, width, plain_product);

    // Powers of two on the rows of a and the columns of b would show if they were not balanced.
    float *a = (float *)p.a, *b = (float *)p.b;
    EACH (i, (rows - 1) * p.a_stride + depth) a[i] *= 0x1p20f;
    EACH (i, depth * width) b[i] *= 0x1p-20f;
    ColumnBalance balance = {
        b, depth, MAX_SLAB, width, random_floats(width), random_floats(width), random_floats(depth),
    };
    memset(balance.gains, 0, depth * sizeof(float));
    EXPECT(ops->balance_columns(&balance));
    EACH (n, width) EXPECT(is_power_of_two(balance.scales[n]));

    float *staged = random_floats((rows - 1) * STAGED_STRIDE + round_up(depth, 16));
    RowBalance *balances = random_bytes(rows * sizeof *balances);
    ops->balance_rows(staged, balances, a, p.a_stride, rows, depth, balance.gains, 0);
    EACH (r, rows) EXPECT(is_power_of_two(balances[r].scale));
    p.a = staged, p.a_stride = STAGED_STRIDE, p.scales = balance.scales;
    ops->panel(&(InnerPanel){p, balances, balance.terms});
    expect_all_near(p.c, want, output_size(&p), 1e-5);
}

static void test_rows_left_to_the_plain_tile(const InnerProductOps *ops, int depth) {
    const float odd[] = {NAN, INFINITY, -INFINITY, 1e30f, 1e4f};
    EACH (i, COUNT(odd)) {
        start_case("%g in a row of %d", odd[i], depth);
        float *a = random_floats(depth), *gains = random_floats(depth);
        float *staged = random_floats(round_up(depth, 16));
        const int at = pick(0, depth - 1);
        EACH (k, depth) gains[k] = k != at;
        a[at] = odd[i];
        RowBalance balance;
        ops->balance_rows(staged, &balance, a, depth, 1, depth, gains, 1);
        EXPECT(balance.scale == 0);
        EACH (k, depth) expect_within(staged[k], a[k], 0);
    }
}

static void test_widen(const InnerProductOps *ops, int width, int stride) {
    const int depth = pick(1, 5);
    start_case("widening %d x %d", depth, width);
    uint16_t *halves = random_bytes(depth * stride * sizeof *halves);
    float *scales = random_floats(width), *wide = random_floats(depth * width);
    EACH (i, depth * stride) halves[i] = float_to_bfloat16(uniform(-1, 1));
    EACH (n, width) scales[n] = ldexpf(1, pick(-9, 9));
    ops->widen(wide, width, halves, stride, depth, FORMAT_BFLOAT16, scales);
    EACH (k, depth)
        EACH (n, width)
            expect_within(wide[k * width + n] * scales[n],
                          bfloat16_to_float(halves[k * stride + n]), 0);
}

void test_target(Isa isa) {
    const InnerProductOps *ops = inner_product_for(isa);
    const int lanes = gemm_for(isa)->lanes, widest = lanes * gemm_for(isa)->max_vectors;
    for (int columns = 1; columns <= widest; columns++)
        for (int rows = 1; rows <= 13; rows++)
            test_product(ops, rows, columns, round_up(columns, lanes));
    for (int depth = 1; depth <= LONGEST; depth++) test_rows_left_to_the_plain_tile(ops, depth);
    for (int width = lanes; width <= widest; width += lanes) test_widen(ops, width, widest);
}
