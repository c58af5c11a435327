#include "micro/reduce.h"

#include "harness.h"

static double folded(Fold fold, const float *x, int length, int stride) {
    double total = fold == PRODUCT ? 1 : fold == MAXIMUM || fold == MINIMUM ? x[0] : 0;
    EACH (i, length) {
        const double v = x[i * stride];
        if (fold == PRODUCT) total *= v;
        else if (fold == MAXIMUM || fold == MINIMUM)
            total = isnan(v) || (fold == MAXIMUM ? v > total : v < total) ? v : total;
        else
            total += fold == SUM          ? v
                     : fold == SUM_ABS    ? fabs(v)
                     : fold == SUM_SQUARE ? v * v
                                          : exp(v);
    }
    return fold == LOG_SUM_EXP ? log(total) : total;
}

static int extreme(const float *x, int length, int stride, int largest, int last) {
    const double best = folded(largest ? MAXIMUM : MINIMUM, x, length, stride);
    int found = -1;
    EACH (i, length)
        if ((x[i * stride] == best || isnan(x[i * stride])) && (last || found < 0)) found = i;
    return found;
}

static void test_matrix(const ReduceOps *ops, int rows, int columns) {
    start_case("%d x %d", rows, columns);
    float *x = random_floats(rows * columns), *by_row = random_floats(rows),
          *by_column = random_floats(columns);
    int64_t *in_row = random_bytes(8 * rows), *in_column = random_bytes(8 * columns);
    EACH (i, rows * columns)
        x[i] = pick(12, 20) / (pick(0, 1) ? 16.0f : -16.0f);  // so that there are ties
    if (pick(0, 1)) x[pick(0, rows * columns - 1)] = NAN;
    for (Fold fold = SUM; fold <= LOG_SUM_EXP; fold++) {
        ops->rows(fold, x, rows, columns, by_row);
        ops->columns(fold, x, rows, columns, columns, by_column);
        EACH (r, rows) expect_near(by_row[r], folded(fold, x + r * columns, columns, 1), 1e-5);
        EACH (c, columns) expect_near(by_column[c], folded(fold, x + c, rows, columns), 1e-5);
    }
    EACH (largest, 2)
        EACH (last, 2) {
            ops->row_extremes(x, rows, columns, largest, last, in_row);
            ops->column_extremes(x, rows, columns, columns, largest, last, in_column);
            EACH (r, rows) EXPECT(in_row[r] == extreme(x + r * columns, columns, 1, largest, last));
            EACH (c, columns) EXPECT(in_column[c] == extreme(x + c, rows, columns, largest, last));
        }
    const double *before = as_doubles(by_column, columns);
    ops->divide(by_column, columns, 3);
    EACH (c, columns) expect_near(by_column[c], before[c] / 3, 1e-7);
    ops->take_roots(by_column, columns);
    ops->take_logarithms(by_column, columns);
    EACH (c, columns) expect_near(by_column[c], log(sqrt(before[c] / 3)), 1e-6);
}

void test_target(Isa isa) {
    EACH (c, LONGEST)
        test_matrix(reduce_for(isa), pick(1, 4), c + 1),
            test_matrix(reduce_for(isa), pick(5, 35), c + 1);
    test_matrix(reduce_for(isa), 3, MAX_FOLD_WIDTH);
}
