#include "micro/gemm.h"

#include "harness.h"
#include "panels.h"

static void test_panel(const GemmOps *ops, int rows, int columns, int depth, Format format,
                       int is_column) {
    start_case("panel of %d x %d x %d, format %d, column %d", rows, columns, depth, format,
               is_column);
    const int width = is_column ? 1 : round_up(columns, ops->lanes);
    Panel p = random_panel(rows, columns, depth, width);
    const int64_t count = p.taps * depth * width;
    float *b = (float *)p.b;
    if (format != FORMAT_FLOAT32)
        EACH (i, count) b[i] = pick(-127, 127) / 128.0f;
    const double *want = panel_answer(&p, width, plain_product);
    if (format != FORMAT_FLOAT32) {
        uint16_t *narrow = random_bytes(2 * count);
        EXPECT(ops->is_exact(b, count, format));
        ops->narrow(narrow, b, count, format);
        p.b = narrow, p.format = format;
    }
    (is_column ? ops->column : ops->panel)(&p);
    expect_all_near(p.c, want, output_size(&p), 1e-4);
}

static void test_pack(const GemmOps *ops, int columns, int channels, int layout) {
    start_case("pack %d columns of %d channels, layout %d", columns, channels, layout);
    const int taps = pick(1, 3), depth = taps * channels;
    const int width = columns == 1 && pick(0, 1) ? 1 : round_up(columns, ops->lanes);
    const int k_stride = (int[]){columns, 1, 2 * columns}[layout],
              n_stride = (int[]){1, depth, 2}[layout];
    const float *from = random_floats((depth - 1) * k_stride + (columns - 1) * n_stride + 1);
    float *to = random_floats(depth * width);
    ops->pack(to, width, from, k_stride, n_stride, depth, columns, taps);
    EACH (k, depth)
        EACH (n, width) {
            const float want = n < columns ? from[k * k_stride + n * n_stride] : 0;
            EXPECT(to[(k % taps * channels + k / taps) * width + n] == want);
        }
}

static void test_narrow_format(const GemmOps *ops, Format format, int count) {
    start_case("%d values in format %d", count, format);
    const int whole = count / ops->lanes * ops->lanes;
    float *values = random_floats(count), *widened = random_floats(whole);
    uint16_t *narrow = random_bytes(2 * whole);
    EACH (i, count) values[i] = pick(-127, 127) / 128.0f;
    ops->narrow(narrow, values, whole, format);
    ops->widen(widened, narrow, whole, format);
    EXPECT(memcmp(values, widened, 4 * whole) == 0 && ops->is_exact(values, count, format));
    values[pick(0, count - 1)] = 1 + 0x1p-12f;
    EXPECT(!ops->is_exact(values, count, format));
}

void test_target(Isa isa) {
    const GemmOps *ops = gemm_for(isa);
    const int widest = ops->lanes * ops->max_vectors;
    for (int columns = 1; columns <= widest; columns++) {
        for (int rows = 1; rows <= MOST_ROWS; rows++)
            test_panel(ops, rows, columns, pick(1, 13), FORMAT_FLOAT32, 0);
        EACH (layout, 3)
            EACH (repeat, 3) test_pack(ops, columns, pick(1, 20), layout);
    }
    for (Format format = FORMAT_FLOAT32; format <= FORMAT_FLOAT16; format++) {
        for (int rows = 1; rows <= ops->tile_rows; rows++) {
            EACH (tail, ops->lanes) test_panel(ops, rows, widest - tail, pick(1, 13), format, 0);
            EACH (repeat, 2) test_panel(ops, rows, widest, 8192 / widest + pick(0, 40), format, 0);
        }
        if (format != FORMAT_FLOAT32)
            EACH (i, LONGEST) test_narrow_format(ops, format, i + 1);
    }
    EACH (row, 9)
        EACH (k, 33) test_panel(ops, row + 1, 1, k + 1, FORMAT_FLOAT32, 1);
}
