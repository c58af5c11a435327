#include "float16.h"
#include "panels.h"

static double half_of(float pair, int shift) {
    return bfloat16_to_float((uint16_t)(float_bits(pair) >> shift));
}
static double pair_product(float a, float b) {
    return half_of(a, 0) * half_of(b, 0) + half_of(a, 16) * half_of(b, 16);
}

static void fill_with_pairs(const Bfloat16Ops *ops, const void *pairs, int64_t count) {
    const float *values = random_floats(2 * count);
    uint16_t *halves = (uint16_t *)pairs;
    ops->round(halves, values, 2 * count);
    EACH (i, 2 * count)
        expect_within(bfloat16_to_float(halves[i]), values[i], fabs(values[i]) / 256);
}

void test_target(Isa isa) {
    const Bfloat16Ops *ops = gemm_bfloat16_for(isa);
    const int lanes = gemm_for(isa)->lanes, widest = lanes * gemm_for(isa)->max_vectors;
    for (int columns = 1; columns <= widest; columns++)
        for (int rows = 1; rows <= MOST_ROWS; rows++) {
            start_case("pairs, %d x %d", rows, columns);
            const int width = round_up(columns, lanes);
            Panel p = random_panel(rows, columns, pick(1, 9), width);
            fill_with_pairs(ops, p.a, (rows - 1) * p.a_stride + p.depth);
            fill_with_pairs(ops, p.b, p.taps * p.depth * width);
            const double *want = panel_answer(&p, width, pair_product);
            ops->panel(&p);
            expect_all_near(p.c, want, output_size(&p), 1e-5);
        }
}
