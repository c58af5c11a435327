#include "micro/quantise.h"

#include "harness.h"

static int quantised_of(float ratio, int zero) {
    return isnan(ratio) ? 0 : (int)clamp(rint(ratio) + zero, 0, 255);
}

static void test_conversions(const QuantiseOps *ops, int n, int flip) {
    start_case("%d values, flip %d", n, flip);
    static const float special[] = {NAN, INFINITY, -INFINITY, 3e9f, -3e9f, 4e4f, -4e4f};
    const float scale = uniform(0.1f, 2);
    const int zero = pick(0, 255);
    float *x = random_floats(n), *scales = random_floats(n), *back = random_floats(n),
          range[2] = {0, 0};
    uint8_t *y = random_bytes(n), *zeros = pick(0, 1) ? random_bytes(n) : NULL;
    EACH (i, n)
        x[i] = pick(0, 9) ? scale * pick(-600, 600) / 4 : special[pick(0, COUNT(special) - 1)];

    double low = 0, high = 0;
    EACH (i, n) low = fmin(low, x[i]), high = fmax(high, x[i]);
    ops->widen_range(x, n, range);
    EXPECT(range[0] == low && range[1] == high);

    ops->quantise(x, y, n, scale, zero, flip);
    ops->dequantise(y, back, n, scale, zero, flip);
    EACH (i, n)
        EXPECT((y[i] ^ flip) == quantised_of(x[i] / scale, zero) &&
               back[i] == ((y[i] ^ flip) - zero) * scale);

    ops->quantise_each(x, y, n, scales, zeros, flip);
    ops->dequantise_each(y, back, n, scales, zeros, flip);
    EACH (i, n) {
        const int own = (zeros ? zeros[i] : 0) ^ flip;
        EXPECT((y[i] ^ flip) == quantised_of(x[i] / scales[i], own) &&
               back[i] == ((y[i] ^ flip) - own) * scales[i]);
    }
}

static void test_wide(const QuantiseOps *ops, int n, int step) {
    start_case("%d wide values, step %d", n, step);
    const int factors = step ? n : 1;
    float *x = random_floats(n), *scales = random_floats(factors);
    int32_t *y = random_bytes(4 * n), *zeros = random_bytes(4 * factors);
    ops->dequantise_wide(y, x, n, scales, zeros, step);
    EACH (i, n) EXPECT(x[i] == (float)((int64_t)y[i] - zeros[i * step]) * scales[i * step]);
    EACH (i, factors) zeros[i] %= 32768;
    EACH (i, n) x[i] = pick(0, 9) ? scales[i * step] * pick(-300000, 300000) / 4 : NAN;
    ops->quantise_wide(x, y, n, scales, zeros, step, -32768, 32767);
    EACH (i, n)
        EXPECT(y[i] == fmin(fmax(rint(x[i] / scales[i * step]) + zeros[i * step], -32768), 32767));
}

static void test_bytes(const QuantiseOps *ops, int n, int flip) {
    start_case("%d bytes, flip %d", n, flip);
    uint8_t *a = random_bytes(n), *b = random_bytes(n), *y = random_bytes(n),
            *table = random_bytes(256);
    ops->look_up(a, y, n, table);
    EACH (i, n) EXPECT(y[i] == table[a[i]]);

    const QuantRange bounds = {pick(0, 255), pick(0, 1) * 20, 255 - pick(0, 1) * 20,
                               pick(0, 1) * 0x80};
    const ByteSum sum = {.first_weight = 0.75f,
                         .second_weight = 0.625f,
                         .offset = -170.5f,
                         .second_flip = pick(0, 1) * 0x80,
                         .bounds = bounds};
    ops->add(a, flip, b, y, n, &sum);
    EACH (i, n) {
        const double exact = (a[i] ^ flip) * 0.75 + (b[i] ^ sum.second_flip) * 0.625 + sum.offset;
        EXPECT((y[i] ^ bounds.flip) == clamp(rint(exact) + bounds.zero, bounds.low, bounds.high));
    }
}

void test_target(Isa isa) {
    EACH (n, 2 * LONGEST)
        EACH (is_signed, 2) {
            test_conversions(quantise_for(isa), n + 1, is_signed * 0x80);
            test_wide(quantise_for(isa), n + 1, is_signed);
            test_bytes(quantise_for(isa), n + 1, is_signed * 0x80);
        }
}
