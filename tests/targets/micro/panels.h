// Random operands for a GEMM tile, and their product.
#pragma once
#include "harness.h"
#include "micro/gemm.h"

enum { MOST_ROWS = 25 };

static int64_t output_size(const Panel *p) { return (p->rows - 1) * p->c_stride + p->columns; }

static Panel random_panel(int rows, int columns, int depth, int width) {
    static Lookahead ahead;
    const int has_table = pick(0, 1);
    Panel p = {
        .a_stride = depth + pick(0, 2),
        .taps = has_table ? pick(1, 3) : 1,
        .depth = depth,
        .columns = columns,
        .rows = rows,
        .c_stride = columns + pick(0, 2),
        .bias = maybe_floats(columns),
        .low = maybe_limit(-1),
        .high = maybe_limit(1),
        .ahead = &ahead,
        .is_cold = pick(0, 3) > 0,
        .has_streams = pick(0, 3) > 0,
        .in_order = !pick(0, 3),
    };
    p.a = random_floats((rows - 1) * p.a_stride + depth);
    p.b = random_floats(p.taps * depth * width);
    p.c = random_floats(output_size(&p));
    p.addend = pick(0, 2) ? maybe_floats(output_size(&p)) : p.c;
    if (has_table) {
        const float **table = random_bytes(p.taps * rows * sizeof *table);
        p.a_offset = pick(0, 3);
        EACH (i, p.taps * rows) table[i] = p.a + pick(0, rows - 1) * p.a_stride - p.a_offset;
        p.table = table;
    }
    ahead = (Lookahead){.next = {p.b}, .left = {4096}, .count = pick(0, 1), .pace = pick(1, 50)};
    return p;
}

static inline double plain_product(float a, float b) { return (double)a * b; }

static double *panel_answer(const Panel *p, int width, double product(float, float)) {
    double *want = as_doubles(p->c, output_size(p));
    const float *b = p->b;
    EACH (r, p->rows)
        EACH (n, p->columns) {
            double sum = entry_or(p->bias, n, 0) + entry_or(p->addend, r * p->c_stride + n, 0);
            EACH (t, p->taps) {
                const float *a =
                    p->table ? p->table[t * p->rows + r] + p->a_offset : p->a + r * p->a_stride;
                EACH (k, p->depth) sum += product(a[k], b[(t * p->depth + k) * width + n]);
            }
            want[r * p->c_stride + n] = clamp(sum, p->low, p->high);
        }
    return want;
}
