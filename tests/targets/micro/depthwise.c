#include "micro/depthwise.h"

#include "harness.h"

typedef enum { PLAIN, TRANSPOSED, GROUPED } Kind;

static double convolved(const DepthwiseLine *d, Kind kind, int64_t x, int64_t c) {
    const int64_t pixel_size = d->channels / d->outputs * d->inputs;
    double sum = 0;
    EACH (k, d->taps) {
        int64_t at = x * d->stride - d->pad + k * d->dilation;
        if (kind == TRANSPOSED)
            at = (x + d->pad - k) % d->stride ? -1 : (x + d->pad - k) / d->stride;
        if (at < 0 || at >= d->input_length) continue;
        EACH (line, d->line_count)
            EACH (i, d->inputs)
                sum += (double)d->lines[line][at * pixel_size + c / d->outputs * d->inputs + i] *
                       d->weights[line][(k * d->inputs + i) * d->channels + c];
    }
    return sum;
}

static void test_line(const DepthwiseOps *ops, Kind kind, int groups, int taps, int stride) {
    const int largest = kind == GROUPED ? ops->largest_group : 1;
    const int inputs = pick(1, largest), outputs = pick(1, largest), channels = groups * outputs;
    const int dilation = kind == TRANSPOSED || pick(0, 4) ? 1 : 2;
    const int reach = (taps - 1) * dilation, pad = pick(0, reach);
    const int length = reach + pick(1, kind == TRANSPOSED ? 5 : 30 * stride);
    const int pixels = kind == TRANSPOSED ? (length - 1) * stride + taps - pad
                                          : (length + 2 * pad - reach - 1) / stride + 1;
    start_case("kind %d, %d groups of %d to %d, %d taps, stride %d, dilation %d, pad %d", kind,
               groups, inputs, outputs, taps, stride, dilation, pad);
    const float *lines[3], *weights[3];
    EACH (i, 3) lines[i] = random_floats(length * groups * inputs);
    EACH (i, 3) weights[i] = random_floats(taps * inputs * channels);
    DepthwiseLine d = {
        .lines = lines,
        .weights = weights,
        .line_count = pick(0, 3),
        .input_length = length,
        .taps = taps,
        .stride = stride,
        .dilation = dilation,
        .pad = pad,
        .channels = channels,
        .inputs = inputs,
        .outputs = outputs,
        .begin = pick(0, 1) * pick(0, pixels - 1),
        .output = random_floats(pixels * channels),
        .bias = maybe_floats(channels),
        .low = maybe_limit(-1),
        .high = maybe_limit(1),
    };
    d.end = pick(0, 1) ? pixels : pick(d.begin + 1, pixels);
    d.residual = pick(0, 2) ? maybe_floats(pixels * channels) : d.output;
    double *want = as_doubles(d.output, pixels * channels);
    for (int64_t x = d.begin; x < d.end; x++)
        EACH (c, channels) {
            const double added = entry_or(d.bias, c, 0) + entry_or(d.residual, x * channels + c, 0);
            want[x * channels + c] = clamp(convolved(&d, kind, x, c) + added, d.low, d.high);
        }
    (LineFunction[]){ops->line, ops->transposed, ops->grouped}[kind](&d);
    expect_all_near(d.output, want, pixels * channels, 5e-5);
}

void test_target(Isa isa) {
    const DepthwiseOps *ops = depthwise_for(isa);
    EACH (g, 35)
        EACH (s, 3) {
            EACH (k, 7) test_line(ops, PLAIN, g + 1, k + 1, s + 1);
            test_line(ops, TRANSPOSED, g + 1, pick(1, 5), s + 1);
            test_line(ops, GROUPED, g + 1, pick(1, 3), s + 1);
        }
}
