#include "micro/norm.h"

#include "harness.h"

static double mean_of(const float *x, int length, int stride) {
    double sum = 0;
    EACH (i, length) sum += x[i * stride];
    return sum / length;
}

static double variance_of(const float *x, int length, int stride, double mean) {
    double sum = 0;
    EACH (i, length) sum += (x[i * stride] - mean) * (x[i * stride] - mean);
    return sum / length;
}

static void expect_moments(Moments got, const float *x, int length, int stride) {
    const double mean = mean_of(x, length, stride);
    expect_within((double)got.centre + got.offset, mean, 1e-6);
    expect_within(got.variance, variance_of(x, length, stride, mean), 2e-6);
}

static void test_matrix(const NormOps *ops, int rows, int length) {
    start_case("%d x %d", rows, length);
    const RowNorm norm = {length, maybe_floats(length), maybe_floats(length), 1e-3f, pick(0, 1)};
    float *x = random_floats(rows * length), *y = random_floats(rows * length),
          *terms = random_floats(3 * length);
    float means[MAX_NORM_ROWS], inverses[MAX_NORM_ROWS];
    if (pick(0, 1))
        EACH (i, rows * length) x[i] += 1000;

    ops->rows(&norm, x, y, rows, means, inverses);
    EACH (r, rows) {
        const float *row = x + r * length;
        const double mean = norm.centred ? mean_of(row, length, 1) : 0;
        const double inverse = 1 / sqrt(variance_of(row, length, 1, mean) + norm.epsilon);
        expect_near(means[r], mean, 1e-6), expect_near(inverses[r], inverse, 1e-5);
        EACH (c, length) {
            const double want =
                (row[c] - mean) * inverse * entry_or(norm.scale, c, 1) + entry_or(norm.bias, c, 0);
            expect_near(y[r * length + c], want, 1e-5);
        }
    }

    expect_moments(ops->row_moments(x, rows * length), x, rows * length, 1);
    ops->rescale_row(x, y, rows * length, 0.5f, 3, -1);
    EACH (i, rows * length) expect_near(y[i], (x[i] - 0.5) * 3 - 1, 1e-6);

    ops->column_moments(x, rows, length, terms);
    EACH (c, length) {
        const float first = terms[c], second = terms[length + c], third = terms[2 * length + c];
        expect_moments((Moments){first, second, third}, x + c, rows, length);
        terms[length + c] = uniform(1, 2);
    }
    ops->rescale_columns(x, y, rows, length, terms);
    EACH (r, rows)
        EACH (c, length) {
            const double want =
                ((double)x[r * length + c] - terms[c]) * terms[length + c] + terms[2 * length + c];
            expect_near(y[r * length + c], want, 1e-6);
        }
}

void test_target(Isa isa) {
    EACH (r, MAX_NORM_ROWS)
        EACH (c, LONGEST) test_matrix(norm_for(isa), r + 1, c + 1);
}
