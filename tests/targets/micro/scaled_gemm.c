// The rounded operands are held against the floats, and the products exactly against those
// operands.
#include "micro/scaled_gemm.h"

#include "harness.h"

enum { MOST_ROWS = 19, MOST_BLOCKS = 3 };
enum { RANDOM, ALIKE, OUTLIERS, KINDS };  // operands that are alike give the largest sums

typedef struct {
    const ScaledKernels *kernels;
    int bits, rows, columns, width, depth, block;
    float *a, *b;  // [rows, depth] and [depth, width]
    float *factors;
    ScaledPanel panel;
} Case;

static float draw(int kind) {
    return kind == ALIKE ? 1 : uniform(-1, 1) * (kind == OUTLIERS && !pick(0, 40) ? 300 : 1);
}

static int value_in(int32_t word, int64_t k, int bits, int is_signed) {
    if (bits == 16) return (int16_t)(word >> k % 2 * 16);
    return is_signed ? (int8_t)(word >> k % 4 * 8) : (uint8_t)(word >> k % 4 * 8);
}

static int activation(const Case *c, int64_t row, int64_t k) {
    const int32_t word = c->panel.a[row * c->panel.a_stride + k * c->bits / 32];
    return value_in(word, k, c->bits, !c->kernels->zero_point) - c->kernels->zero_point;
}

static int weight(const Case *c, int64_t k, int64_t column) {
    const int64_t row = k * c->bits / 32 + (c->bits == 8 ? k / c->block + 1 : 0);
    return value_in(c->panel.b[row * c->width + column], k, c->bits, 1);
}

static double row_scale(const Case *c, int64_t row, int64_t k) {
    return c->panel.row_scales[k / c->block * c->panel.scale_stride + row];
}

static int64_t padded_depth(const Case *c) {
    return scaled_words(c->depth, c->bits) * 32 / c->bits;
}

static void round_weights(Case *c) {
    float *divisors = random_floats(c->depth);
    FloatPanel floats = {random_floats(round_up(c->depth, ROTATED) * c->width), c->depth, c->block,
                         c->width};
    memcpy(floats.values, c->b, 4 * c->depth * c->width);
    EACH (k, c->depth) divisors[k] = c->factors[k] * (c->bits == 8 ? ROTATED : 1);
    int32_t *words = random_bytes(4 * scaled_panel_rows(c->depth, c->block, c->bits) * c->width);
    float *scales = random_floats(c->width);
    c->kernels->quantise_weights(&floats, divisors, words, scales);
    c->panel.b = words, c->panel.column_scales = scales;
}

// Through a table if a `piece` is given.
static void round_rows(Case *c, int piece) {
    ScaledPanel *p = &c->panel;
    p->a_stride = round_up(p->words, WIDEST_LANES),
    p->scale_stride = round_up(c->rows, WIDEST_LANES);
    int32_t *words = random_bytes(4 * c->rows * p->a_stride);
    float *scales = random_floats(MOST_BLOCKS * p->scale_stride);
    const float **table = piece ? random_bytes(c->depth / piece * c->rows * sizeof *table) : NULL;
    EACH (i, piece ? c->depth / piece * c->rows : 0)
        table[i] = c->a + i % c->rows * c->depth + i / c->rows * piece - 3;
    for (int k = 0; k < c->depth; k += c->block) {
        const RowBlock block = {
            .a = c->a + k,
            .a_stride = c->depth,
            .table = piece ? table + k / piece * c->rows : NULL,
            .a_offset = 3,
            .piece = piece,
            .skipped = piece ? k % piece : 0,
            .rows = c->rows,
            .length = least(c->block, c->depth - k),
            .factors = c->factors + k,
            .words = words + scaled_words(k, c->bits),
            .word_stride = p->a_stride,
            .scales = scales + k / c->block * p->scale_stride,
        };
        p->has_infinities |= c->kernels->quantise_rows(&block);
    }
    p->a = words, p->row_scales = scales;
}

static Case make_case(const ScaledGemmOps *ops, int bits, int rows, int columns, int depth,
                      int kind) {
    static Lookahead ahead;
    Case c = {bits == 16 ? &ops->int16 : &ops->int8, bits, rows, columns,
              round_up(columns, ops->lanes),         depth};
    c.block = round_up(pick((depth + MOST_BLOCKS - 1) / MOST_BLOCKS, least(depth, LONGEST_BLOCK)),
                       ROTATED);
    c.a = random_floats(rows * depth), c.b = random_floats(depth * c.width);
    c.factors = random_floats(depth + WIDEST_LANES);
    EACH (i, rows * depth) c.a[i] = draw(kind);
    EACH (i, depth * c.width) c.b[i] = i % c.width < columns ? draw(kind) : 0;
    EACH (k, depth)
        c.factors[k] = (kind == ALIKE ? 1 : uniform(0.5f, 1)) / (bits == 8 ? ROTATED : 1);
    ahead = (Lookahead){.next = {(char *)c.b}, .left = {4096}, .count = pick(0, 1), .pace = 2};
    c.panel = (ScaledPanel){
        .words = scaled_words(depth, bits),
        .block_words = scaled_words(c.block, bits),
        .columns = columns,
        .rows = rows,
        .c_stride = columns + pick(0, 2),
        .low = -INFINITY,
        .high = INFINITY,
        .ahead = &ahead,
        .is_cold = pick(0, 1),
    };
    c.panel.c = random_floats((rows - 1) * c.panel.c_stride + columns);
    return c;
}

// Value k of an operand as it should be before rounding; `x` has `step` between its values.
static double prepared(const Case *c, const float *x, int64_t step, int64_t k, int is_weight) {
    const int64_t span = c->bits == 8 ? ROTATED : 1;
    double sum = 0;
    for (int64_t j = k / span * span; j < least(k / span * span + span, c->depth); j++) {
        const double factor = is_weight ? 1 / (c->factors[j] * (double)span) : c->factors[j];
        sum += (__builtin_parityll(j & k & (span - 1)) ? -1 : 1) * x[j * step] * factor;
    }
    return sum;
}

// Each is within half a step, or a whole one for a weight that must not become zero.
static void expect_rounded(const Case *c, int row, int column) {
    const double step = c->panel.column_scales[column] / HEADROOM;
    EACH (k, padded_depth(c)) {
        const double row_step = row_scale(c, row, k) * HEADROOM;
        expect_within(activation(c, row, k) * row_step, prepared(c, c->a + row * c->depth, 1, k, 0),
                      0.51 * row_step);
        const double wanted = prepared(c, c->b + column, c->width, k, 1);
        expect_within(weight(c, k, column) * step, wanted, (fabs(wanted) < step ? 1 : 0.51) * step);
    }
}

// With every scale 1, and one block at a time, the result is the integer sum itself.
static void expect_exact_sums(const Case *c) {
    ScaledPanel p = c->panel;
    float *ones = random_floats(WIDEST_LANES * 4);
    EACH (i, WIDEST_LANES * 4) ones[i] = 1;
    p.row_scales = p.column_scales = ones;
    for (int64_t start = 0; start < c->depth; start += c->block) {
        const int64_t end = least(start + c->block, padded_depth(c));
        p.a = c->panel.a + scaled_words(start, c->bits),
        p.words = scaled_words(end - start, c->bits);
        p.b = c->panel.b + scaled_panel_rows(start, c->block, c->bits) * c->width;
        c->kernels->multiply(&p);
        EACH (r, c->rows)
            EACH (n, c->columns) {
                int64_t sum = 0;
                for (int64_t k = start; k < end; k++) sum += activation(c, r, k) * weight(c, k, n);
                EXPECT(p.c[r * p.c_stride + n] == (float)sum);
            }
    }
}

static void expect_rescaled(Case *c) {
    ScaledPanel *p = &c->panel;
    const int64_t size = (c->rows - 1) * p->c_stride + c->columns;
    p->bias = maybe_floats(c->columns), p->addend = pick(0, 2) ? maybe_floats(size) : p->c;
    p->low = maybe_limit(-1), p->high = maybe_limit(1);
    const double *before = as_doubles(p->c, size);
    c->kernels->multiply(p);
    EACH (at, size) {
        const int64_t r = at / p->c_stride, n = at % p->c_stride;
        if (n >= c->columns) {
            EXPECT(p->c[at] == before[at]);
            continue;
        }
        double sum = entry_or(p->bias, n, 0), sizes = 2;
        sum += p->addend == p->c ? before[at] : entry_or(p->addend, at, 0);
        sizes += fabs(sum);
        EACH (k, padded_depth(c)) {
            const double term =
                activation(c, r, k) * weight(c, k, n) * row_scale(c, r, k) * p->column_scales[n];
            sum += term, sizes += fabs(term);
        }
        expect_within(p->c[at], clamp(sum, p->low, p->high), 1e-6 * sizes);
    }
}

static void test_product(const ScaledGemmOps *ops, int bits, int rows, int columns, int depth) {
    const int kind = pick(0, KINDS - 1), piece = pick(0, 1) * pick(1, least(depth, 40));
    if (piece) depth -= depth % piece;
    start_case("int%d, %d x %d x %d, kind %d, pieces of %d", bits, rows, depth, columns, kind,
               piece);
    Case c = make_case(ops, bits, rows, columns, depth, kind);
    round_weights(&c), round_rows(&c, piece);
    expect_rounded(&c, pick(0, rows - 1), pick(0, columns - 1));
    expect_exact_sums(&c);
    expect_rescaled(&c);
}

// Rows of extreme sizes keep their precision, and those that are not finite give what floats do.
static void test_extremes(const ScaledGemmOps *ops, int bits) {
    static const float SIZES[] = {0, 1e-25f, 1e35f, 1, 1, 1, 1}, ODD[] = {NAN, INFINITY, -INFINITY};
    start_case("int%d, extremes", bits);
    Case c = make_case(ops, bits, COUNT(SIZES), ops->lanes + 1, pick(20, 150), RANDOM);
    EACH (i, c.rows * c.depth) c.a[i] *= SIZES[i / c.depth];
    EACH (i, c.depth * c.width) c.b[i] *= pick(0, 9) ? 1 : pick(0, 1) * 1e-9f;
    EACH (i, 5) c.a[least(3 + i, 5) * c.depth + pick(0, c.depth - 1)] = ODD[i ? pick(1, 2) : 0];
    round_weights(&c), round_rows(&c, 0);
    c.kernels->multiply(&c.panel);
    EACH (r, c.rows)
        EACH (n, c.columns) {
            double sum = 0;
            EACH (k, c.depth) sum += (double)c.a[r * c.depth + k] * c.b[k * c.width + n];
            expect_within(c.panel.c[r * c.panel.c_stride + n], bits == 8 && isinf(sum) ? NAN : sum,
                          SIZES[r] * (bits == 8 ? 0.5 : 0.005));
        }
}

static void test_energies(const ScaledGemmOps *ops) {
    start_case("energies");
    const int width = ops->lanes * ops->max_vectors, depth = 5;
    const FloatPanel floats = {random_floats(depth * width), depth, ROTATED, width};
    float *energies = random_floats(depth);
    double *want = as_doubles(energies, depth);
    EACH (n, width) {
        double peak = 0;
        EACH (k, depth) peak = fmax(peak, fabs(floats.values[k * width + n]));
        EACH (k, depth) want[k] += pow(floats.values[k * width + n] / peak, 2);
    }
    EXPECT(ops->add_energies(&floats, energies));
    expect_all_near(energies, want, depth, 1e-5);
    floats.values[pick(0, depth * width - 1)] = pick(0, 1) ? NAN : -INFINITY;
    EXPECT(!ops->add_energies(&floats, energies));
}

void test_target(Isa isa) {
    const ScaledGemmOps *ops = scaled_gemm_for(isa);
    for (int bits = 8; bits <= 16; bits += 8) {
        EACH (vector, ops->max_vectors)
            EACH (row, MOST_ROWS)
                test_product(ops, bits, row + 1, vector * ops->lanes + pick(1, ops->lanes),
                             pick(1, row % 4 ? 70 : MOST_BLOCKS * LONGEST_BLOCK));
        EACH (repeat, 4)
            test_product(ops, bits, 7, ops->lanes * pick(1, ops->max_vectors), 2 * LONGEST_BLOCK);
        EACH (repeat, 20) test_extremes(ops, bits);
    }
    test_energies(ops);
}
