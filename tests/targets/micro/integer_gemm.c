#include "micro/integer_gemm.h"

#include "harness.h"

enum { MOST_ROWS = 20 };

// Scales and biases are exact in a few bits, so that each output has only one right value.
static IntegerProduct random_product(const IntegerGemmOps *ops, int rows, int columns) {
    static Epilogue epilogue;
    const int padded = columns + ops->panel_width;
    float *scales = random_floats(padded), *bias = random_floats(padded);
    EACH (n, padded) scales[n] = ldexpf(1, pick(-10, -7)), bias[n] = pick(-40, 40) / 4.0f;
    IntegerProduct p = {
        .x_zero = pick(0, 255),
        .x_scale = 0.5f,
        .scales = scales,
        .bias = bias,
        .output = pick(0, 2),
        .weight_sums = memset(random_bytes(4 * padded), 0, 4 * padded),
        .columns = columns,
        .bounds = {pick(0, 255), pick(0, 1) * 20, 255 - pick(0, 1) * 20, pick(0, 1) * 0x80},
    };
    p.y = random_bytes(rows * columns * (p.output == OUTPUT_BYTES ? 1 : 4));
    epilogue = (Epilogue){
        .residual = maybe_floats(rows * columns), .low = maybe_limit(-9), .high = maybe_limit(9)};
    if (p.output == OUTPUT_FLOATS && pick(0, 1)) p.epilogue = &epilogue;
    if (p.output == OUTPUT_BYTES && pick(0, 1)) {
        p.residual = random_bytes(rows * columns);
        p.sum = (ByteSum){.first_weight = 0.75f,
                          .second_weight = 0.5f,
                          .offset = -60.25f,
                          .second_flip = pick(0, 1) * 0x80,
                          .bounds = {pick(0, 255), 0, 255, pick(0, 1) * 0x80}};
    }
    return p;
}

static void expect_output(const IntegerProduct *p, int row, int column, int32_t sum) {
    const int64_t at = row * p->columns + column;
    double real = (double)sum * p->scales[column] * p->x_scale + p->bias[column];
    if (p->output == OUTPUT_SUMS) {
        expect_within(((int32_t *)p->y)[at], sum, 0);
    } else if (p->output == OUTPUT_FLOATS) {
        const Epilogue *e = p->epilogue;
        expect_near(((float *)p->y)[at],
                    e ? clamp(real + entry_or(e->residual, at, 0), e->low, e->high) : real, 1e-6);
    } else {
        QuantRange bounds = p->bounds;
        if (p->residual) {
            real = clamp(rint(real), bounds.low - bounds.zero, bounds.high - bounds.zero) *
                       p->sum.first_weight +
                   (p->residual[at] ^ p->sum.second_flip) * p->sum.second_weight + p->sum.offset;
            bounds = p->sum.bounds;
        }
        expect_within(((uint8_t *)p->y)[at] ^ bounds.flip,
                      clamp(rint(real) + bounds.zero, bounds.low, bounds.high), 0);
    }
}

static void test_dense(const IntegerGemmOps *ops, int rows, int columns) {
    start_case("dense, %d x %d", rows, columns);
    IntegerProduct p = random_product(ops, rows, columns);
    const int size = ops->value_size, per_word = 4 / size, width = round_up(columns, ops->lanes);
    p.run_count = pick(1, 3), p.run_steps = pick(1, 9);
    p.runs = (const int64_t[]){0, 4 * p.run_steps, 8 * p.run_steps};
    const int depth = p.run_count * p.run_steps * per_word, x_zero = p.x_zero;
    if (ops->signed_x) p.x_zero -= 128;

    const uint8_t *x = random_bytes(rows * depth), *starts[MOST_ROWS];
    uint8_t *converted = random_bytes(rows * depth * size + 4 * (ops->lanes - 1));  // for sum_rows
    int32_t row_sums[MOST_ROWS], *zeros = random_bytes(4 * (columns + ops->panel_width));
    ops->convert(x, converted, rows * depth, ops->signed_x ? 0x80 : 0, size);
    EACH (r, rows) starts[r] = converted + r * depth * size;

    const int8_t *w = random_bytes(depth * columns);
    void *panel = random_bytes(depth * width * size);
    int16_t *centred = random_bytes(2 * depth * columns);
    int64_t panel_size = depth * width * size;
    p.weight_zeros = pick(0, 1) ? zeros : NULL;
    EACH (n, columns) {
        zeros[n] = p.weight_zeros ? pick(-128, 127) : 0;
        EACH (k, depth) {
            const int64_t at = (k / per_word * width + n) * per_word + k % per_word;
            if (size == 1) ((int8_t *)panel)[at] = w[k * columns + n];
            else ((int16_t *)panel)[at] = w[k * columns + n];
            ((int32_t *)p.weight_sums)[n] += centred[n * depth + k] = w[k * columns + n] - zeros[n];
        }
    }
    if (ops->pack_with_excess) {
        const int windows = p.run_count * round_up(4 * p.run_steps, EXCESS_WINDOW) / EXCESS_WINDOW;
        panel = random_bytes(windows * width * EXCESS_ROOM), p.weight_zeros = NULL;
        panel_size = ops->pack_with_excess(centred, columns, p.run_count, 4 * p.run_steps, panel);
    }
    const IntegerBlock block = {.x = starts,
                                .row_sums = row_sums,
                                .panel = panel,
                                .panel_size = panel_size,
                                .rows = rows,
                                .columns = columns};
    ops->sum_rows(&p, &block, depth / p.run_count);
    ops->multiply(&p, &block);
    EACH (r, rows)
        EACH (n, columns) {
            int32_t sum = 0;
            EACH (k, depth) sum += (x[r * depth + k] - x_zero) * (w[k * columns + n] - zeros[n]);
            expect_output(&p, r, n, sum);
        }
}

static void test_packing(const IntegerGemmOps *ops, int rows, int columns) {
    start_case("packed quickly, %d x %d", rows, columns);
    IntegerProduct p = random_product(ops, rows, columns);
    const int size = ops->has_byte_dot ? 1 : 2, depth = pick(1, 19), x_zero = p.x_zero;
    const int by_column = pick(0, 1), width = round_up(columns, ops->lanes);
    int32_t row_sums[MOST_ROWS], *zeros = random_bytes(4 * (columns + ops->panel_width));
    EACH (n, columns + ops->panel_width) zeros[n] = pick(-128, 127);
    const PanelSource w = {random_bytes(depth * columns),
                           by_column ? 1 : columns,
                           by_column ? depth : 1,
                           columns,
                           1,
                           depth,
                           pick(0, 1) * 0x80,
                           zeros};
    p.run_count = 1, p.run_steps = round_up(depth * size, 4) / 4, p.runs = (const int64_t[]){0};
    p.in_pairs = !ops->has_byte_dot, p.weight_zeros = p.in_pairs ? NULL : zeros;
    if (ops->signed_x) p.x_zero -= 128;
    const uint8_t *x = random_bytes(rows * depth), *starts[MOST_ROWS];
    uint8_t *converted = random_bytes(rows * depth * size + 4 * ops->lanes);
    ops->convert(x, converted, rows * depth, ops->signed_x ? 0x80 : 0, size);
    EACH (r, rows) starts[r] = converted + r * depth * size;
    char *panel = random_bytes(4 * p.run_steps * width);
    const IntegerBlock block = {starts, 0,    row_sums, panel,  4 * p.run_steps * width,
                                0,      rows, 0,        columns};
    ops->pack_quickly(&w, panel, (int32_t *)p.weight_sums);
    if (p.weight_zeros) ops->sum_rows(&p, &block, depth);
    ops->multiply(&p, &block);
    EACH (r, rows)
        EACH (n, columns) {
            int32_t sum = 0;
            EACH (k, depth)
                sum += (x[r * depth + k] - x_zero) *
                       ((int8_t)(w.weights[k * w.k_stride + n * w.n_stride] ^ w.flip) - zeros[n]);
            expect_output(&p, r, n, sum);
        }
}

static void test_depthwise(const IntegerGemmOps *ops, int rows, int columns) {
    start_case("depthwise, %d x %d", rows, columns);
    IntegerProduct p = random_product(ops, rows, columns);
    const int width = round_up(columns, ops->lanes), taps = 3;
    p.depthwise = 1, p.run_count = taps, p.run_steps = 1,
    p.runs = (const int64_t[]){0, width, 2 * width};
    const uint8_t *x = random_bytes((rows + taps - 1) * width), *starts[MOST_ROWS];
    int32_t *w = random_bytes(4 * taps * width);
    EACH (r, rows) starts[r] = x + r * width;
    EACH (k, taps)
        EACH (n, columns) ((int32_t *)p.weight_sums)[n] += w[k * width + n] = pick(-255, 255);
    ops->multiply(
        &p, &(IntegerBlock){.x = starts, .panel = (char *)w, .rows = rows, .columns = columns});
    EACH (r, rows)
        EACH (n, columns) {
            int32_t sum = 0;
            EACH (k, taps) sum += (x[(r + k) * width + n] - p.x_zero) * w[k * width + n];
            expect_output(&p, r, n, sum);
        }
}

static void test_winograd(const IntegerGemmOps *ops, int columns) {
    static const int FACTORS[6][3] = {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4},
                                      {1, 2, 4}, {1, -2, 4},   {0, 0, 12}};
    const int height = pick(1, 4), length = pick(1, 30), channels = pick(1, 2 * ops->lanes + 3);
    start_case("winograd, %d x %d pixels, %d channels to %d", height, length, channels, columns);
    IntegerProduct p = random_product(ops, height * length, columns);
    const int count = round_up(length, 4) / 4, width = round_up(columns, ops->lanes);
    const int pairs = round_up(channels, 2) / 2, padded = round_up(channels, 2 * ops->lanes);
    const Winograd s = {
        .channels = channels,
        .line_stride = (4 * count + 2) * channels,
        .height = height,
        .width = length,
        .position_size = 2 * padded,
        .inputs = random_bytes(count * 36 * 2 * padded),
        .products = random_bytes(count * 36 * 4 * ops->panel_width),
    };
    const uint8_t *x = random_bytes(6 * s.line_stride + padded - channels), *starts[MOST_ROWS];
    EACH (i, count) starts[i] = x + 4 * i * channels;
    const int8_t (*w)[channels][3][3] = random_bytes(columns * channels * 9);
    int16_t (*panel)[pairs][width][2] =
        memset(random_bytes(36 * sizeof *panel), 0, 36 * sizeof *panel);
    EACH (n, columns)
        EACH (c, channels)
            EACH (a, 3)
                EACH (b, 3) {
                    ((int32_t *)p.weight_sums)[n] += w[n][c][a][b];
                    EACH (i, 6)
                        EACH (j, 6)
                            panel[6 * j + i][c / 2][n][c % 2] +=
                                FACTORS[i][a] * FACTORS[j][b] * w[n][c][a][b];
                }
    const IntegerBlock block = {
        .x = starts, .panel = (char *)panel, .rows = count, .columns = columns};
    ops->transform_tiles(&s, &block);
    ops->multiply_winograd(&p, &s, &block);
    EACH (i, height)
        EACH (j, length)
            EACH (n, columns) {
                int32_t sum = 0;
                EACH (c, channels)
                    EACH (a, 3)
                        EACH (b, 3)
                            sum +=
                                (x[(i + a) * s.line_stride + (j + b) * channels + c] - p.x_zero) *
                                w[n][c][a][b];
                expect_output(&p, i * length + j, n, sum);
            }
}

void test_target(Isa isa) {
    const IntegerGemmOps *ops = integer_gemm_for(isa);
    EACH (n, ops->panel_width) {
        EACH (r, MOST_ROWS) test_dense(ops, r + 1, n + 1), test_depthwise(ops, r + 1, n + 1);
        test_winograd(ops, n + 1), test_packing(ops, pick(1, MOST_ROWS), n + 1);
    }
}
