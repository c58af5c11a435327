#include "micro/typed_lines.h"

#include "harness.h"

static const TypedLineOps *ops;

static double folded(Fold fold, const double *x, int length, int stride) {
    const double starts[LOG_SUM_EXP + 1] = {[PRODUCT] = 1, [MAXIMUM] = -INFINITY, INFINITY};
    double t = starts[fold];
    EACH (i, length) {
        const double v = x[i * stride];
        const double next[] = {t + v,      t + fabs(v), t + v * v, t * v,
                               fmax(t, v), fmin(t, v),  t + exp(v)};
        t = isnan(t) || isnan(v) ? NAN : next[fold];
    }
    return fold == LOG_SUM_EXP ? log(t) : t;
}

// With ties.
static double *random_doubles(int count) {
    double *x = random_bytes(8 * count);
    EACH (i, count) x[i] = pick(12, 20) / (pick(0, 1) ? 16.0 : -16.0);
    if (count && pick(0, 1)) x[pick(0, count - 1)] = NAN;
    return x;
}

static void test_doubles(int rows, int columns) {
    start_case("%d x %d doubles", rows, columns);
    double *x = random_doubles(rows * columns), *y = random_doubles(rows * columns);
    double *by_row = random_doubles(rows), *by_column = random_doubles(columns);
    for (Fold fold = SUM; fold <= LOG_SUM_EXP; fold++) {
        ops->rows(fold, TYPE_FLOAT64, x, rows, columns, by_row);
        ops->columns(fold, TYPE_FLOAT64, x, rows, columns, columns, by_column);
        EACH (r, rows) expect_near(by_row[r], folded(fold, x + r * columns, columns, 1), 1e-14);
        EACH (c, columns) expect_near(by_column[c], folded(fold, x + c, rows, columns), 1e-14);
    }
    EACH (of_rows, 2)
        EACH (logarithm, 2) {
            ops->softmax(x, y, rows, columns, columns, of_rows, logarithm);
            EACH (i, rows * columns) {
                const double want = x[i] - (of_rows ? by_row[i / columns] : by_column[i % columns]);
                expect_near(y[i], logarithm ? want : exp(want), 1e-14);
            }
        }
}

#define DEFINE_INTEGER_TEST(T, dtype, lowest, highest)                                             \
    static T folded_##T(Fold fold, const T *x, int length, int stride) {                           \
        const T starts[MINIMUM + 1] = {[PRODUCT] = 1, lowest, highest};                            \
        T t = starts[fold];                                                                        \
        EACH (i, length) {                                                                         \
            const T v = x[i * stride];                                                             \
            const uint64_t u = v;                                                                  \
            const T next[] = {t + u, v < 0 ? t - u : t + u, t + u * u,                             \
                              t * u, v > t ? v : t,         v < t ? v : t};                        \
            t = next[fold];                                                                        \
        }                                                                                          \
        return t;                                                                                  \
    }                                                                                              \
    static void test_##T(int rows, int columns) {                                                  \
        start_case("%d x %d of " #T, rows, columns);                                               \
        T *x = random_bytes(sizeof(T) * rows * columns), *by_row = random_bytes(sizeof(T) * rows), \
          *by_column = random_bytes(sizeof(T) * columns);                                          \
        for (Fold fold = sizeof(T) == 8 ? SUM : MAXIMUM; fold <= MINIMUM; fold++) {                \
            ops->rows(fold, dtype, x, rows, columns, by_row);                                      \
            ops->columns(fold, dtype, x, rows, columns, columns, by_column);                       \
            EACH (r, rows) EXPECT(by_row[r] == folded_##T(fold, x + r * columns, columns, 1));     \
            EACH (c, columns) EXPECT(by_column[c] == folded_##T(fold, x + c, rows, columns));      \
        }                                                                                          \
    }
DEFINE_INTEGER_TEST(uint8_t, TYPE_UINT8, 0, UINT8_MAX)
DEFINE_INTEGER_TEST(int16_t, TYPE_INT16, INT16_MIN, INT16_MAX)
DEFINE_INTEGER_TEST(int32_t, TYPE_INT32, INT32_MIN, INT32_MAX)
DEFINE_INTEGER_TEST(int64_t, TYPE_INT64, INT64_MIN, INT64_MAX)
DEFINE_INTEGER_TEST(uint64_t, TYPE_UINT64, 0, UINT64_MAX)

static int least_key(const uint64_t *keys, int length, int stride, int last) {
    int found = 0;
    EACH (i, length)
        if (keys[i * stride] < keys[found * stride] ||
            (last && keys[i * stride] == keys[found * stride]))
            found = i;
    return found;
}

static void test_keys(int rows, int columns) {
    start_case("%d x %d keys", rows, columns);
    const int size = rows * columns, last = pick(0, 1), first_rows = pick(1, rows);
    const KeyOrder order = {TYPE_FLOAT64, pick(0, 1), pick(0, 1)};
    const double *x = random_doubles(size);
    uint64_t *keys = random_bytes(8 * size), *best = random_bytes(8 * columns);
    int64_t *in_row = random_bytes(8 * rows), *in_column = random_bytes(8 * columns);
    ops->make_keys(&order, x, size, keys);
    EACH (i, size - 1) {
        const double a = x[i], b = x[i + 1];
        EXPECT((keys[i] < keys[i + 1]) == (isnan(a)        ? order.nan_wins
                                           : isnan(b)      ? !order.nan_wins
                                           : order.largest ? a > b
                                                           : a < b));
    }
    ops->least_in_rows(keys, rows, columns, last, in_row);
    ops->least_in_columns(keys, 0, first_rows, columns, last, best, in_column);
    ops->least_in_columns(keys + first_rows * columns, first_rows, rows - first_rows, columns, last,
                          best, in_column);
    EACH (r, rows) EXPECT(in_row[r] == least_key(keys + r * columns, columns, 1, last));
    EACH (c, columns) EXPECT(in_column[c] == least_key(keys + c, rows, columns, last));
    const int count = least(columns, KEYS_IN_A_MASK);
    const uint64_t *end = keys + size - count, mask = ops->below(end, count, keys[0]);
    EACH (i, KEYS_IN_A_MASK) EXPECT((mask >> i & 1) == (i < count && end[i] < keys[0]));
}

void test_target(Isa isa) {
    ops = typed_lines_for(isa);
    EACH (columns, LONGEST) {
        const int rows = pick(0, 19);
        test_doubles(rows, columns), test_keys(rows + 1, columns + 1);
        test_uint8_t(rows, 2 * columns + 1), test_int16_t(rows, columns);
        test_int32_t(rows, columns), test_int64_t(rows, columns), test_uint64_t(rows, columns);
    }
}
