#include "unpacked.h"

#include "gemm_frame.h"

#define HEIGHT 4

INLINE void tile(const Panel *p, int64_t b_stride, int64_t row, int rows, int vectors,
                 int last_lanes) {
    vf sums[HEIGHT][MAX_VECTORS];
    EACH_SUM sums[r][v] = vf_zero();
    const float *a = p->a + row * p->a_stride, *b = p->b;
    for (int64_t k = 0; k < p->depth; k++) {
        vf weights[MAX_VECTORS];
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            weights[v] = vf_load_upto(b + k * b_stride + v * LANES, LANES_OF(v));
        EACH_SUM sums[r][v] = vf_accumulate(vf_set(a[r * p->a_stride + k]), weights[v], sums[r][v]);
    }
    finish(p, sums, row, rows, vectors, last_lanes);
}

INLINE void strip(const Panel *p, int64_t b_stride, int vectors, int last_lanes) {
    int64_t row = 0;
    for (; row + HEIGHT <= p->rows; row += HEIGHT)
        tile(p, b_stride, row, HEIGHT, vectors, last_lanes);
    if (p->rows & 2) tile(p, b_stride, row, 2, vectors, last_lanes), row += 2;
    if (p->rows & 1) tile(p, b_stride, row, 1, vectors, last_lanes);
}

static void multiply(const Panel *whole, int64_t b_stride) {
    Panel p = *whole;
    p.scales = NULL;
    for (int left = whole->columns, taken; left > 0; left -= taken) {
        taken = left >= MAX_VECTORS * LANES ? MAX_VECTORS * LANES
                : left >= 2 * LANES         ? 2 * LANES
                : left >= LANES             ? LANES
                                            : left;
        if (taken == MAX_VECTORS * LANES) strip(&p, b_stride, MAX_VECTORS, LANES);
        else if (taken == 2 * LANES) strip(&p, b_stride, 2, LANES);
        else if (taken == LANES) strip(&p, b_stride, 1, LANES);
        else strip(&p, b_stride, 1, taken & (LANES - 1));
        p.b = (const float *)p.b + taken, p.c += taken;
        if (p.bias) p.bias += taken;
        if (p.addend) p.addend += taken;
    }
}

const UnpackedOps TARGETED(unpacked) = {multiply};
