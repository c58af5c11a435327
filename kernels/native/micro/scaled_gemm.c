// Also built for: avx512vnni avxvnni neondot
#include "scaled_gemm.h"

#include "scaled_operands.h"

#define STEPS 2  // of the depth loop, unrolled
#define CACHE_LINE 64

typedef vf Totals[MAX_VECTORS];  // of one row, before the columns' scales
typedef vi Sums[MAX_VECTORS];

INLINE vi dot_quads(vi sum, vi a, vi b) {
#if HAS_BYTE_DOT
    return vi_dot_bytes(sum, a, b);
#else
    UNROLLED_FOR (int shift = 0; shift < 32; shift += 8)
        sum += (a >> shift & 0xFF) * ((vi)((vu)b << (24 - shift)) >> 24);
    return sum;
#endif
}

// A tile's rows of activations, as two threes: an address can scale the stride by 1 or 2.
typedef struct {
    const char *upper, *lower;
    int64_t stride;
} Rows;

INLINE vi spread_word(Rows a, int row, int word) {
    return vi_spread((row < 3 ? a.upper : a.lower) + row % 3 * a.stride + 4 * word);
}

// Hides the pointers from the compiler, which would keep an offset for each row and spill them.
INLINE Rows moved_on(Rows a, int words) {
    a.upper += 4 * words, a.lower += 4 * words;
    __asm__("" : "+r"(a.upper), "+r"(a.lower), "+r"(a.stride));
    return a;
}

INLINE void step(Sums *sums, Rows a, int k, const int32_t *b, int rows, int vectors, int bits) {
    vi weights[MAX_VECTORS];
    UNROLLED_FOR (int v = 0; v < vectors; v++) weights[v] = vi_load(b + v * LANES);
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        const vi word = spread_word(a, r, k);
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[r][v] = bits == 16 ? vi_dot_pairs(sums[r][v], word, weights[v])
                                    : dot_quads(sums[r][v], word, weights[v]);
    }
}

#ifdef SHORT_STEPS
// The 16-bit sums take the registers, so the 32-bit ones wait in memory.
INLINE void short_steps(volatile Sums *sums, Rows a, const int32_t *b, int rows, int vectors) {
    vbits halves[FULL_ROWS][MAX_VECTORS], weights[MAX_VECTORS];
    UNROLLED_FOR (int s = 0; s < SHORT_STEPS; s++, b += vectors * LANES) {
        UNROLLED_FOR (int v = 0; v < vectors; v++) weights[v] = (vbits)vi_load(b + v * LANES);
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            const vbits word = (vbits)spread_word(a, r, s);
            UNROLLED_FOR (int v = 0; v < vectors; v++) {
                const vbits products = X86(maddubs_epi16)(word, weights[v]);
                if (s) __asm__ volatile("vpaddw %1, %0, %0" : "+v"(halves[r][v]) : "v"(products));
                else halves[r][v] = products;
            }
        }
    }
    EACH_SUM sums[r][v] += (vi)X86(madd_epi16)(halves[r][v], X86(set1_epi16)(1));
}
#endif

// `fetch` moves on by `fetch_step` for each word of the depth.
INLINE void tile(const ScaledPanel *p, int64_t row, Totals *totals, const char *fetch,
                 int64_t fetch_step, int rows, int vectors, int bits) {
    static const Totals nothing[FULL_ROWS];
    const Totals *carried = nothing;
    const int64_t width = vectors * LANES;
    const int32_t *b = p->b, *first = p->a + row * p->a_stride;
    Rows a = {(const char *)first, (const char *)(first + (rows > 3) * 3 * p->a_stride),
              4 * p->a_stride};
    const float *scales = p->row_scales + row;
    for (int64_t left = p->words; left > 0; left -= p->block_words, scales += p->scale_stride) {
        const int64_t words = left < p->block_words ? left : p->block_words;
        const char *end = a.upper + 4 * (words - words % STEPS);
        Sums sums[FULL_ROWS];
        // Loading is free here, while copying a register may take a multiplier's slot.
        EACH_SUM sums[r][v] = bits == 8 ? ((const volatile vi *)b)[v] : vi_set(0);
        b += bits == 8 ? width : 0;
        while (a.upper != end) {
#ifdef SHORT_STEPS
            if (bits == 8) {
                UNROLLED_FOR (int s = 0; s < SHORT_STEPS; s += 2, fetch += 2 * fetch_step)
                    __builtin_prefetch(fetch, 0, 2);
                short_steps(sums, a, b, rows, vectors);
                a = moved_on(a, SHORT_STEPS), b += SHORT_STEPS * width;
                continue;
            }
#endif
            UNROLLED_FOR (int s = 0; s < STEPS; s++, b += width, fetch += fetch_step) {
                __builtin_prefetch(fetch, 0, 2);
                step(sums, a, s, b, rows, vectors, bits);
            }
            a = moved_on(a, STEPS);
        }
        if (bits == 16 && words % STEPS) step(sums, a, 0, b, rows, vectors, bits);
        EACH_SUM totals[r][v] =
            vf_fma(vf_from_int(vi_settled(sums[r][v])), vf_set(scales[r]), carried[r][v]);
        carried = totals;
    }
}

typedef void ScaledTile(const ScaledPanel *, int64_t row, Totals *, const char *fetch,
                        int64_t fetch_step);

#define EACH_HEIGHT(F, ...) \
    F(1, __VA_ARGS__)       \
    F(2, __VA_ARGS__) F(3, __VA_ARGS__) F(4, __VA_ARGS__) F(5, __VA_ARGS__) F(6, __VA_ARGS__)
#if MAX_VECTORS == 4
#define EACH_SHAPE(F, bits) \
    EACH_HEIGHT(F, 1, bits) EACH_HEIGHT(F, 2, bits) EACH_HEIGHT(F, 3, bits) EACH_HEIGHT(F, 4, bits)
#else
#define EACH_SHAPE(F, bits) EACH_HEIGHT(F, 1, bits) EACH_HEIGHT(F, 2, bits)
#endif
#define DEFINE_SHAPE(rows, vectors, bits)                                                         \
    static void int##bits##_##rows##x##vectors(const ScaledPanel *p, int64_t row, Totals *totals, \
                                               const char *fetch, int64_t fetch_step) {           \
        tile(p, row, totals, fetch, fetch_step, rows, vectors, bits);                             \
    }
#define LIST_TILE(rows, vectors, bits) [vectors - 1][rows - 1] = int##bits##_##rows##x##vectors,
EACH_SHAPE(DEFINE_SHAPE, 16)
EACH_SHAPE(DEFINE_SHAPE, 8)
typedef ScaledTile *const Tiles[MAX_VECTORS][FULL_ROWS];
static Tiles INT16_TILES = {EACH_SHAPE(LIST_TILE, 16)}, INT8_TILES = {EACH_SHAPE(LIST_TILE, 8)};

// A block with infinities holds their signs, and has an infinite scale. Its sum has given the right
// infinity unless two of them disagree, so each is added again on its own.
static void add_infinities(const ScaledPanel *p, int64_t row, Totals totals, int vectors) {
    for (int64_t k = 0; k < 2 * p->words; k++) {
        const int16_t sign = (int16_t)(p->a[row * p->a_stride + k / 2] >> k % 2 * 16);
        if (!sign || p->row_scales[k / 2 / p->block_words * p->scale_stride + row] != INFINITY)
            continue;
        for (int v = 0; v < vectors; v++) {
            const vu words = (vu)vi_load(p->b + (k / 2 * vectors + v) * LANES);
            totals[v] += vf_from_int((vi)(words << (k % 2 ? 0 : 16)) >> 16) * (sign * INFINITY);
        }
    }
}

INLINE void store_rows(const ScaledPanel *p, int64_t row, int rows, const Totals *totals,
                       int vectors, int last_lanes) {
#define EACH_VECTOR UNROLLED_FOR (int v = 0; v < vectors; v++)
    const int64_t stride = p->c_stride;
    const int clamps = p->low > -INFINITY || p->high < INFINITY;
    const vf low = vf_set(p->low), high = vf_set(p->high);
    const float *addend = p->addend;
    float *c = p->c;
    Totals scale, bias, y;
    EACH_VECTOR {
        scale[v] = vf_load(p->column_scales + v * LANES);
        bias[v] = p->bias ? vf_load_upto(p->bias + v * LANES, LANES_OF(v)) : vf_zero();
    }
    for (int64_t r = 0, at = row * stride; r < rows; r++, at += stride) {
        EACH_VECTOR y[v] = vf_fma(totals[r][v], scale[v], bias[v]);
        if (addend) EACH_VECTOR y[v] += vf_load_upto(addend + at + v * LANES, LANES_OF(v));
        if (clamps) EACH_VECTOR y[v] = vf_clamp(y[v], low, high);
        EACH_VECTOR vf_store_upto(c + at + v * LANES, y[v], LANES_OF(v));
    }
}

static void multiply(const ScaledPanel *p, Tiles tiles) {
    const int vectors = (p->columns + LANES - 1) / LANES;
    // Tiles of nearly equal height: a low one cannot hide the multiplier's latency.
    const int count = (int)(p->rows + FULL_ROWS - 1) / FULL_ROWS;
    const int height = (int)p->rows / count, taller = (int)p->rows % count;
    int64_t fetch_step = (int64_t)(p->ahead->pace * (float)(height + (taller > 0))) + 1;
    fetch_step = fetch_step < CACHE_LINE ? fetch_step : CACHE_LINE;
    Totals totals[FULL_ROWS];
    for (int64_t index = 0, row = 0; index < count; index++) {
        const int rows = height + (index < taller);
        Fetcher fetcher = {(const char *)p->b};
        take_share(p->ahead, &fetcher, fetch_step, p->words);
        if (p->is_cold) {
            const float *first = (p->addend ? p->addend : p->c) + row * p->c_stride;
            for (int r = 0; r < rows; r++, first += p->c_stride)
                for (int at = 0; at < p->columns; at += CACHE_LINE / 4)
                    __builtin_prefetch(first + at, 1, 3);
        }
        tiles[vectors - 1][rows - 1](p, row, totals, fetcher.next, fetcher.step);
        for (int r = 0; p->has_infinities && r < rows; r++)
            add_infinities(p, row + r, totals[r], vectors);
        if (p->columns == MAX_VECTORS * LANES) store_rows(p, row, rows, totals, MAX_VECTORS, LANES);
        else if (p->columns == 2 * LANES) store_rows(p, row, rows, totals, 2, LANES);
        else if (vectors == 1) store_rows(p, row, rows, totals, 1, p->columns);
        else if (vectors == 2) store_rows(p, row, rows, totals, 2, p->columns - LANES);
        else if (MAX_VECTORS > 2 && vectors == 3)
            store_rows(p, row, rows, totals, 3, p->columns - 2 * LANES);
        else if (MAX_VECTORS > 2) store_rows(p, row, rows, totals, 4, p->columns - 3 * LANES);
        row += rows;
    }
}

static void multiply_int16(const ScaledPanel *p) { multiply(p, INT16_TILES); }
static void multiply_int8(const ScaledPanel *p) { multiply(p, INT8_TILES); }

// NEON multiplies four int16 at a time, just as it does floats.
#if defined(X86)
#define INT16_GAINS 1
#else
#define INT16_GAINS 0
#endif

const ScaledGemmOps TARGETED(scaled_gemm) = {
    .lanes = LANES,
    .max_vectors = MAX_VECTORS,
    .tile_rows = FULL_ROWS,
    .int16_gains = INT16_GAINS,
    .int8_gains = INT16_GAINS || HAS_BYTE_DOT,
    .add_energies = add_energies,
    .int16 = {quantise_rows_int16, multiply_int16, quantise_weights_int16, 0},
    .int8 = {quantise_rows_int8, multiply_int8, quantise_weights_int8, BYTE_ZERO},
};
