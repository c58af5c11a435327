#include "micro/softmax.h"

#include "harness.h"

static void softmax(double *x, int length, int stride, int logarithm) {
    double total = 0;
    EACH (i, length) total += exp(x[i * stride]);
    EACH (i, length)
        x[i * stride] = logarithm ? x[i * stride] - log(total) : exp(x[i * stride]) / total;
}

static void test_matrix(const SoftmaxOps *ops, int rows, int columns, int by_rows, int logarithm) {
    start_case("%d x %d, by rows %d, logarithm %d", rows, columns, by_rows, logarithm);
    const int size = rows * columns;
    const float offset = pick(-2, 2) * 100;
    float *x = random_floats(size), *y = pick(0, 1) ? x : random_floats(size);
    EACH (i, size) x[i] = 8 * x[i] + offset;
    if (rows > 1 && columns > 1) x[pick(0, size - 1)] = -INFINITY;
    double *want = as_doubles(x, size);
    if (by_rows) {
        EACH (r, rows) softmax(want + r * columns, columns, 1, logarithm);
        ops->rows(x, y, rows, columns, logarithm);
    } else {
        EACH (c, columns) softmax(want + c, rows, columns, logarithm);
        ops->columns(x, y, rows, columns, columns, logarithm);
    }
    expect_all_near(y, want, size, 2e-6);
}

void test_target(Isa isa) {
    EACH (c, LONGEST)
        EACH (by_rows, 2)
            EACH (logarithm, 2)
                test_matrix(softmax_for(isa), pick(1, 20), c + 1, by_rows, logarithm);
}
