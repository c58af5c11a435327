#include "micro/recurrence.h"

#include "harness.h"

static void test_step(const RecurrenceOps *ops, int by_value, int keys, int values) {
    start_case("by value %d, sizes %d and %d", by_value, keys, values);
    LinearStep s = {keys, values, pick(1, 3), pick(0, 1), pick(0, 1), uniform(0, 1), 0.3f};
    s.queries = random_floats(s.query_count * keys), s.key = random_floats(keys);
    s.value = random_floats(values), s.decay = random_floats(s.decay_step ? keys : 1);
    s.state = random_floats(keys * values), s.update = random_floats(values);
    s.past = pick(0, 1) ? s.state : random_floats(keys * values);
    s.outputs = random_floats(s.query_count * values);
    double *want = as_doubles(s.past, keys * values);
    (by_value ? ops->step_by_value : ops->step_by_key)(&s);
#define ENTRY(i, j) want[by_value ? (j) * keys + (i) : (i) * values + (j)]
    EACH (j, values) {
        double recalled = 0;
        EACH (i, keys) recalled += (ENTRY(i, j) *= s.decay[i * s.decay_step]) * s.key[i];
        const double update = s.rate * (s.value[j] - s.retrieves * recalled);
        expect_near(s.update[j], update, 1e-5);
        EACH (i, keys) ENTRY(i, j) += s.key[i] * update;
        EACH (q, s.query_count) {
            double sum = 0;
            EACH (i, keys) sum += ENTRY(i, j) * s.queries[q * keys + i];
            expect_near(s.outputs[q * values + j], s.scale * sum, 1e-5);
        }
    }
    expect_all_near(s.state, want, keys * values, 1e-5);
}

void test_target(Isa isa) {
    const RecurrenceOps *ops = recurrence_for(isa);
    for (int n = 1; n <= LONGEST; n++) {
        test_step(ops, 0, pick(1, 20), n), test_step(ops, 1, n, pick(1, 20));
        start_case("multiply_add of %d", n);
        float *y = random_floats(n), *a = random_floats(n), *b = random_floats(n);
        const float *start = maybe_floats(n);
        ops->multiply_add(y, start, a, b, n);
        EACH (i, n) expect_near(y[i], entry_or(start, i, 0) + (double)a[i] * b[i], 1e-6);
    }
}
