#include "micro/n_bits_gemm.h"

#include "float16.h"
#include "harness.h"

static void store_factor(char *header, int index, FactorType type, float value) {
    if (type == FACTORS_FLOAT32) ((float *)header)[index] = value;
    else
        ((uint16_t *)header)[index] =
            type == FACTORS_FLOAT16 ? float_to_float16(value) : float_to_bfloat16(value);
}

// Also gives the panel's weights, as [depth, width].
static char *random_panel(NBitsLayout *m, int width, float *weights) {
    const int per_word = 32 / m->bits;
    m->blocks = round_up(m->depth, m->block) / m->block;
    m->header_size = (m->factors == FACTORS_FLOAT32 ? 4 : 2) * width << m->has_zeros;
    m->panel_size = m->blocks * (m->header_size + m->block / per_word * width * 4);
    char *panel = random_bytes(m->panel_size);
    EACH (b, m->blocks)
        EACH (n, width) {
            char *header = panel + b * (m->panel_size / m->blocks);
            const uint32_t *words = (const uint32_t *)(header + m->header_size);
            const float scale = ldexpf(pick(-16, 16), -3 - m->bits),
                        offset = m->has_zeros * pick(-8, 7);
            store_factor(header, n, m->factors, scale);
            if (m->has_zeros) store_factor(header, width + n, m->factors, offset);
            EACH (k, least(m->block, m->depth - b * m->block)) {
                const int quant = words[k / per_word * width + n] >> k % per_word * m->bits &
                                  ((1 << m->bits) - 1);
                weights[(b * m->block + k) * width + n] =
                    (m->has_levels ? m->levels[quant] : quant - (1 << (m->bits - 1)) - offset) *
                    scale;
            }
        }
    return panel;
}

static void test_product(const NBitsGemmOps *ops, int rows, int columns, int bits,
                         int by_integers) {
    const int width = ops->panel_width,
              block = least(16 << pick(0, 3), by_integers ? ops->integer_block : 128);
    const int depth = by_integers ? pick(1, 2 * block + 9) : 8 * pick(1, block / 4 + 1);
    start_case("%d x %d x %d, %d bits in blocks of %d, by integers %d", rows, columns, depth, bits,
               block, by_integers);
    const Epilogue epilogue = {
        .residual = maybe_floats(rows * columns), .low = maybe_limit(-2), .high = maybe_limit(2)};
    // With 127 in every block, quantising these loses nothing.
    float *x = random_floats(rows * depth), *weights = random_floats(depth * width);
    EACH (r, rows)
        EACH (k, depth) x[r * depth + k] = (k % block ? pick(-127, 127) : 127) / 128.0f;
    NBitsProduct p = {
        .layout = {.bits = bits,
                   .block = block,
                   .has_zeros = pick(0, 1),
                   .factors = pick(0, 2),
                   .depth = depth,
                   .columns = columns},
        .x = (char *)x,
        .x_stride = 4 * depth,
        .bias = random_floats(width),
        .epilogue = &epilogue,
        .deterministic = pick(0, 1),
        .y = random_floats(rows * columns),
    };
    p.layout.has_levels = bits == 4 && !by_integers && !p.layout.has_zeros && pick(0, 1);
    EACH (i, 16) p.layout.levels[i] = uniform(-8, 8);
    const char *panel = random_panel(&p.layout, width, weights);
    if (by_integers) {
        p.x_stride = p.layout.blocks * (sizeof(BlockHeader) + block);
        p.x = random_bytes(rows * p.x_stride);
        EACH (r, rows)
            ops->quantise(x + r * depth, depth, (char *)p.x + r * p.x_stride, block, bits);
    }
    (by_integers ? ops->multiply_quantised : ops->multiply_floats)(
        &p, panel, 0, rows, 0, random_bytes(2 * p.layout.panel_size));
    EACH (r, rows)
        EACH (n, columns) {
            double sum = p.bias[n] + entry_or(epilogue.residual, r * columns + n, 0);
            EACH (k, depth) sum += (double)x[r * depth + k] * weights[k * width + n];
            expect_near(p.y[r * columns + n], clamp(sum, epilogue.low, epilogue.high), 1e-4);
        }

    float *expanded = random_floats(depth * columns);
    ops->expand(&p.layout, panel, expanded, columns, columns);
    EACH (k, depth)
        EACH (n, columns) EXPECT(expanded[k * columns + n] == weights[k * width + n]);
}

void test_target(Isa isa) {
    const NBitsGemmOps *ops = n_bits_gemm_for(isa);
    for (int bits = 4; bits <= 8; bits += 4)
        EACH (r, 4 * ops->tile_rows)
            EACH (n, ops->panel_width) {
                test_product(ops, r + 1, n + 1, bits, 0);
                if (bits <= ops->integer_bits) test_product(ops, r + 1, n + 1, bits, 1);
            }
}
