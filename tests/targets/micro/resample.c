#include "micro/resample.h"

#include "harness.h"

static void test_rows(const ResampleOps *ops, int length, int adds) {
    start_case("rows of %d, adds %d", length, adds);
    const int count = pick(1, 4);
    const float *rows[4], *weights = random_floats(count);
    EACH (r, count) rows[r] = random_floats(length);
    float *y = random_floats(length);
    double *want = as_doubles(y, length);
    EACH (i, length) want[i] *= adds;
    EACH (r, count)
        EACH (i, length) want[i] += (double)weights[r] * rows[r][i];
    ops->blend(y, rows, weights, count, length, adds);
    expect_all_near(y, want, length, 1e-6);

    uint8_t *bytes = random_bytes(length);
    EACH (i, length) want[i] = adds * y[i] + 1.25 * bytes[i];
    ops->blend_bytes(y, bytes, 1.25f, length, adds);
    expect_all_near(y, want, length, 1e-6);
    EACH (i, length) y[i] -= 30;
    ops->round_to_bytes(bytes, y, length);
    EACH (i, length) expect_within(bytes[i], clamp(y[i], 0, 255), 0.5);
}

static void test_pixels(const ResampleOps *ops, int pixels, int inner) {
    start_case("%d pixels of %d", pixels, inner);
    const int length = pick(1, 3 * pixels), count = pick(1, 4),
              size = pick(0, 1) ? inner : 4 * inner;
    int32_t *indices = random_bytes(4 * count * pixels);
    EACH (t, count)
        EACH (o, pixels) indices[t * pixels + o] = least(o * length / pixels + t, length - 1);
    const Taps taps = {indices, random_floats(count * pixels), count, pixels};
    float *x = random_floats(length * inner), *y = random_floats(pixels * inner);
    ops->interpolate(y, x, &taps, pixels, inner);
    EACH (o, pixels)
        EACH (c, inner) {
            double sum = 0;
            EACH (t, count)
                sum +=
                    (double)taps.weights[t * pixels + o] * x[indices[t * pixels + o] * inner + c];
            expect_near(y[o * inner + c], sum, 1e-6);
        }
    char *from = random_bytes(length * size), *to = random_bytes(pixels * size);
    ops->pick(to, from, indices, pixels, size);
    EACH (o, pixels) EXPECT(memcmp(to + o * size, from + indices[o] * size, size) == 0);
}

void test_target(Isa isa) {
    const ResampleOps *ops = resample_for(isa);
    EACH (n, LONGEST) {
        EACH (adds, 2) test_rows(ops, n + 1, adds);
        EACH (inner, 4) test_pixels(ops, n + 1, inner + 1);
        test_pixels(ops, pick(1, 5), n + 1);
    }
}
