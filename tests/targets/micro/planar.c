#include "micro/planar.h"

#include "harness.h"

static void test_line(const PlanarOps *ops, int length, int outputs) {
    start_case("%d pixels, %d outputs", length, outputs);
    const PlanarTap taps[] = {{5, 2}, {0, 0}, {1, 1}};
    const int inputs = pick(1, 3), tap_count = pick(0, 3), pitch = length + 5;
    const Correlation c = {
        .x = random_floats(inputs * pitch),
        .weights = random_floats(outputs * inputs * 3),
        .bias = maybe_floats(outputs),
        .y = random_floats(outputs * length),
        .taps = taps,
        .tap_count = tap_count,
        .length = length,
        .inputs = inputs,
        .outputs = outputs,
        .x_stride = pitch,
        .y_stride = length,
        .input_stride = 3,
        .output_stride = 3 * inputs,
    };
    ops->correlate(&c);
    EACH (o, outputs)
        EACH (i, length) {
            double sum = entry_or(c.bias, o, 0);
            EACH (k, inputs)
                EACH (t, tap_count)
                    sum += c.x[k * pitch + i + taps[t].offset] *
                           c.weights[(o * inputs + k) * 3 + taps[t].weight];
            expect_near(c.y[o * length + i], sum, 1e-5);
        }
}

void test_target(Isa isa) {
    EACH (length, LONGEST)
        EACH (outputs, 9) test_line(planar_for(isa), length + 1, outputs + 1);
}
