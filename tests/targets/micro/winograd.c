// The two transforms, with a filter's multiplied in between, must give the direct convolution.
#include "micro/winograd.h"

#include "harness.h"

typedef struct {
    int points, outputs, is_square;
} Form;

static const Form FORMS[] = {{4, 2, 1}, {6, 4, 1},  {6, 2, 1}, {8, 6, 0},
                             {8, 4, 0}, {10, 6, 0}, {10, 4, 0}};

static double finite_point(int points, int i) {
    return i ? WINOGRAD_PAIRS[points / 2 - 2][(i - 1) / 2] * (i % 2 ? 1 : -1) : 0;
}

// What a tap contributes to point i of the transformed filter.
static double filter_factor(int points, int taps, int i, int tap) {
    if (i == points - 1) return tap == taps - 1;
    double factor = pow(finite_point(points, i), tap);
    EACH (j, points - 1)
        if (j != i) factor /= finite_point(points, i) - finite_point(points, j);
    return factor;
}

static void test_tile(const WinogradOps *ops, Form form, int channels, int is_whole) {
    start_case("%d outputs of %d points, %d channels, whole %d", form.outputs, form.points,
               channels, is_whole);
    const int n = form.points, taps = n - form.outputs + 1, padded = round_up(channels, 16);
    const int down = form.is_square ? n : 1, taps_down = form.is_square ? taps : 1;
    const int across_cut = !is_whole, down_cut = !is_whole && form.is_square;

    // The tensor is just the part of the patch that is inside it.
    Patch in = {.top = pick(0, down_cut),
                .bottom = down - pick(0, 2 * down_cut),
                .left = pick(0, across_cut),
                .right = n - pick(0, 2 * across_cut)};
    Transform t = {
        .points = n,
        .outputs = form.outputs,
        .is_square = form.is_square,
        .patches = &in,
        .count = 1,
        .step_y = (in.right - in.left) * channels,
        .step_x = channels,
        .channels = channels,
        .transformed = random_floats(down * n * padded),
        .point_step = padded,
        .slope = pick(0, 1) ? 1 : 0.25f,
    };
    in.origin = -in.top * t.step_y - in.left * channels;
    const float *x = t.pixels = random_floats((in.bottom - in.top) * t.step_y);
    const int64_t x_step = t.step_y;
    const Patch out = {.bottom = down - taps_down + 1 - pick(0, down_cut),
                       .right = form.outputs - pick(0, across_cut)};
    char is_even;
    const int64_t count = ops->input(&t, &out, &is_even);
    expect_near(count, is_even, 0);

    const float *filter = random_floats(taps_down * taps * padded);
    float *weights = random_floats(padded), factors[MAX_POINTS * MAX_POINTS];
    EACH (j, n)
        EACH (i, down) {
            EACH (a, taps_down)
                EACH (b, taps)
                    factors[a * taps + b] = filter_factor(n, taps, j, b) *
                                            (form.is_square ? filter_factor(n, taps, i, a) : 1);
            ops->combine(weights, filter, factors, taps_down * taps, padded);
            EACH (c, channels) t.transformed[(j * down + i) * padded + c] *= weights[c];
        }

    const int64_t size = out.bottom * out.right * channels;
    t.patches = &out, t.step_y = out.right * channels, t.pixels = random_floats(size);
    t.bias = maybe_floats(channels), t.residual = maybe_floats(size);
    t.low = maybe_limit(-1), t.high = maybe_limit(1);
    ops->output(&t);

    EACH (i, out.bottom)
        EACH (j, out.right)
            EACH (c, channels) {
                const int64_t at = i * t.step_y + j * channels + c;
                double sum = entry_or(t.bias, c, 0) + entry_or(t.residual, at, 0);
                EACH (a, taps_down)
                    EACH (b, taps) {
                        if (i + a < in.top || i + a >= in.bottom || j + b < in.left ||
                            j + b >= in.right)
                            continue;
                        const double value =
                            x[in.origin + (i + a) * x_step + (j + b) * channels + c];
                        sum += (value < 0 ? value * t.slope : value) *
                               filter[(a * taps + b) * padded + c];
                    }
                expect_near(t.pixels[at], clamp(sum, t.low, t.high), 1e-4);
            }
}

// Every pixel holds a 1 in some channel, but one of them holds `odd` there.
static void test_evenness(const WinogradOps *ops, Form form, int channels, int pixel, float odd) {
    start_case("%d outputs of %d points, %g in pixel %d", form.outputs, form.points, odd, pixel);
    const int n = form.points, down = form.is_square ? n : 1, padded = round_up(channels, 16);
    const Patch in = {.bottom = down, .right = n};
    const Patch out = {.bottom = form.is_square ? form.outputs : 1, .right = form.outputs};
    const Transform t = {
        .points = n,
        .outputs = form.outputs,
        .is_square = form.is_square,
        .patches = &in,
        .count = 1,
        .pixels = random_floats(down * n * channels),
        .step_y = n * channels,
        .step_x = channels,
        .channels = channels,
        .transformed = random_floats(down * n * padded),
        .point_step = padded,
        .slope = 1,
    };
    EACH (i, down * n * channels) t.pixels[i] = 0;
    EACH (i, down * n) t.pixels[i * channels + pick(0, channels - 1)] = i == pixel ? odd : 1;

    const int taps = n - form.outputs + 1, y = pixel / n, x = pixel % n;
    const int all_see_it = x >= out.right - 1 && x < taps && y >= out.bottom - 1 && y < taps;
    char is_even;
    ops->input(&t, &out, &is_even);
    expect_near(is_even, isfinite(odd) && (fabsf(odd) < MAX_CONTRAST || all_see_it), 0);
}

void test_target(Isa isa) {
    static const float odd[] = {0, -9, -1e4f, INFINITY, NAN};
    EACH (f, COUNT(FORMS))
        EACH (pixel, FORMS[f].points * (FORMS[f].is_square ? FORMS[f].points : 1))
            EACH (i, COUNT(odd))
                test_evenness(winograd_for(isa), FORMS[f], pick(1, 35), pixel, odd[i]);
    EACH (f, COUNT(FORMS))
        EACH (c, 35)
            EACH (is_whole, 2) test_tile(winograd_for(isa), FORMS[f], c + 1, is_whole);
}
