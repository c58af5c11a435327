// Also built for: avx512vnni avxvnni neondot
#include "n_bits_gemm.h"

#include "../vec/integer.h"
#include "../vec/permute.h"

#define VECTORS 2
#define STEP_SIZE (VECTORS * sizeof(vi))
#define TILE_ROWS (REGISTERS == 32 ? 6 : 4)
#define EPILOGUE_ROWS 36
#define FETCH_AHEAD 4096
#define EACH_VECTOR UNROLLED_FOR (int v = 0; v < VECTORS; v++)
#define EACH_ROW UNROLLED_FOR (int r = 0; r < rows; r++)

// How a panel's words hold their weights. Spread nibbles take a byte each and have float32 factors;
// the commonest such layout, blocks of 32 without zero points, has tiles of its own.
enum { NIBBLES, BYTES, SPREAD_NIBBLES, SPREAD_COMMON, LEVELS };

typedef void Tile(const NBitsProduct *, const char *panel, int64_t row, int64_t column);

// Panels, and the matrices of successive steps, follow each other in memory.
INLINE void fetch_ahead(const char *p) {
    UNROLLED_FOR (size_t i = 0; i < STEP_SIZE; i += 64)
        __builtin_prefetch(p + FETCH_AHEAD + i, 0, 2);
}

// The block's scales come first, and its zero points from index VECTORS on.
INLINE vf load_factors(const NBitsLayout *layout, const char *header, int index) {
    if (layout->factors == FACTORS_FLOAT32) return vf_load((const float *)header + index * LANES);
    const uint16_t *halves = (const uint16_t *)header + index * LANES;
    return layout->factors == FACTORS_BFLOAT16 ? vf_load_bfloat16(halves) : vf_load_float16(halves);
}

INLINE void write_tile(const NBitsProduct *p, vf totals[][VECTORS], int64_t row, int64_t column,
                       const int rows) {
    const int64_t columns = p->layout.columns;
    EACH_VECTOR {
        const int64_t at = column + v * LANES;
        if (at >= columns) break;
        EACH_ROW store_output(p->epilogue, p->y, (row + r) * columns + at,
                              totals[r][v] + vf_load(p->bias + at), columns - at);
    }
}

// Tiles of nearly equal height, with the rest of the epilogue while they are in cache.
static void run_tiles(const NBitsProduct *p, Tile *const *by_height, const char *panel, int64_t row,
                      int64_t rows, int64_t column) {
    const int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, stride = p->layout.columns;
    const int64_t columns = stride - column < VECTORS * LANES ? stride - column : VECTORS * LANES;
    const int64_t lower = rows / tiles, taller = rows % tiles;
    for (int64_t t = 0, first = row; t < tiles; t++) {
        const int64_t height = lower + (t < taller);
        by_height[height - 1](p, panel, row, column);
        row += height;
        if (p->epilogue && p->epilogue->rest && (row - first >= EPILOGUE_ROWS || t == tiles - 1)) {
            p->epilogue->rest(p->epilogue, p->y + first * stride + column, stride, first,
                              row - first, column, columns);
            first = row;
        }
    }
}

#if TILE_ROWS == 6
#define EACH_HEIGHT(F, ...) \
    F(1, __VA_ARGS__)       \
    F(2, __VA_ARGS__) F(3, __VA_ARGS__) F(4, __VA_ARGS__) F(5, __VA_ARGS__) F(6, __VA_ARGS__)
#else
#define EACH_HEIGHT(F, ...) F(1, __VA_ARGS__) F(2, __VA_ARGS__) F(3, __VA_ARGS__) F(4, __VA_ARGS__)
#endif
#define DEFINE(rows, tile, form)                                                              \
    static void tile##_##form##_##rows(const NBitsProduct *p, const char *panel, int64_t row, \
                                       int64_t column) {                                      \
        tile(p, panel, row, column, rows, form);                                              \
    }
#define LIST(rows, tile, form) tile##_##form##_##rows,
#define DEFINE_TILES(tile, form)    \
    EACH_HEIGHT(DEFINE, tile, form) \
    static Tile *const tile##_##form[] = {EACH_HEIGHT(LIST, tile, form)};

// Float activations

INLINE vf picked_level(const float *levels, vi codes) {
#if LANES == 16
    return vf_permute(vf_load(levels), codes);
#elif LANES == 8
    const vmask is_low = vf_equal(vf_from_int(codes & 8), vf_zero());
    return vf_select(is_low, vf_permute(vf_load(levels), codes),
                     vf_permute(vf_load(levels + 8), codes));
#else
    codes &= 15;
    return (vf){levels[codes[0]], levels[codes[1]], levels[codes[2]], levels[codes[3]]};
#endif
}

// A quantised value's distance from the middle one, or the level that it picks.
INLINE vf centred_weight(const NBitsLayout *layout, vi word, int index, const int form) {
    const int bits = form == BYTES ? 8 : 4;
    const vi shifted = (vi)((vu)word >> (index * bits));
    if (form == LEVELS) return picked_level(layout->levels, shifted);
#if LANES == 16
    const vf centred = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    if (bits == 4) return _mm512_permutexvar_ps((vbits)shifted, centred);
#endif
    return vf_from_int((shifted & ((1 << bits) - 1)) - (1 << (bits - 1)));
}

INLINE void add_float_block(const NBitsLayout *layout, const char *header, const float *const *x,
                            int64_t k, int64_t end, vf totals[][VECTORS], const int rows,
                            const int form, const int has_zeros, const int chains) {
    const int bits = form == BYTES ? 8 : 4;
    const char *words = header + layout->header_size;
    vf sums[2][TILE_ROWS][VECTORS] = {0}, zero[VECTORS];
    if (has_zeros) EACH_VECTOR zero[v] = load_factors(layout, header, VECTORS + v);
    fetch_ahead(header);
    for (; k < end; k += 32 / bits, words += STEP_SIZE) {
        fetch_ahead(words);
        UNROLLED_FOR (int i = 0; i < 32 / bits; i++) EACH_VECTOR {
                vf w = centred_weight(layout, vi_load(words + v * sizeof(vi)), i, form);
                if (has_zeros) w -= zero[v];
                const int c = i % chains;
                EACH_ROW sums[c][r][v] = vf_fma(vf_set(x[r][k + i]), w, sums[c][r][v]);
            }
    }
    EACH_VECTOR {
        const vf scale = load_factors(layout, header, v);
        UNROLLED_FOR (int c = 0; c < chains; c++)
            EACH_ROW totals[r][v] = vf_fma(sums[c][r][v], scale, totals[r][v]);
    }
}

INLINE void float_tile(const NBitsProduct *p, const char *panel, int64_t row, int64_t column,
                       const int rows, const int form) {
    const NBitsLayout *layout = &p->layout;
    const int bits = form == BYTES ? 8 : 4;
    const float *x[TILE_ROWS];
    vf totals[TILE_ROWS][VECTORS];
    EACH_ROW {
        x[r] = (const float *)(p->x + (row + r) * p->x_stride);
        EACH_VECTOR totals[r][v] = vf_zero();
    }
    for (int64_t k = 0; k < layout->depth; k += layout->block) {
        const int64_t end = k + layout->block < layout->depth ? k + layout->block : layout->depth;
#define ADD_BLOCK(chains)                                                         \
    if (form != LEVELS && layout->has_zeros)                                      \
        add_float_block(layout, panel, x, k, end, totals, rows, form, 1, chains); \
    else add_float_block(layout, panel, x, k, end, totals, rows, form, 0, chains)
        // Two chains of sums hide the latency of few rows, but round differently from one.
        if (rows * 8 <= REGISTERS / 2 && !p->deterministic) {
            ADD_BLOCK(2);
        } else {
            ADD_BLOCK(1);
        }
        panel += layout->header_size + layout->block * bits / 32 * STEP_SIZE;
    }
    write_tile(p, totals, row, column, rows);
}

DEFINE_TILES(float_tile, NIBBLES)
DEFINE_TILES(float_tile, BYTES)
DEFINE_TILES(float_tile, LEVELS)

static void multiply_floats(const NBitsProduct *p, const char *panel, int64_t row, int64_t rows,
                            int64_t column, char *scratch) {
    (void)scratch;
    Tile *const *tiles = p->layout.bits == 4 ? float_tile_NIBBLES : float_tile_BYTES;
    run_tiles(p, p->layout.has_levels ? float_tile_LEVELS : tiles, panel, row, rows, column);
}

INLINE void expand_bits(const NBitsLayout *layout, const char *panel, float *y, int64_t stride,
                        int64_t columns, const int form) {
    const int bits = form == BYTES ? 8 : 4;
    vf scale[VECTORS], zero[VECTORS];
    for (int64_t k = 0; k < layout->depth;) {
        const int64_t end = k + layout->block < layout->depth ? k + layout->block : layout->depth;
        EACH_VECTOR {
            scale[v] = load_factors(layout, panel, v);
            zero[v] = layout->has_zeros ? load_factors(layout, panel, VECTORS + v) : vf_zero();
        }
        for (panel += layout->header_size; k < end; k += 32 / bits, panel += STEP_SIZE) {
            fetch_ahead(panel);
            UNROLLED_FOR (int i = 0; i < 32 / bits; i++) EACH_VECTOR {
                    if (k + i >= end || columns <= v * LANES) break;
                    vf w =
                        centred_weight(layout, vi_load(panel + v * sizeof(vi)), i, form) - zero[v];
                    vf_store_upto(y + (k + i) * stride + v * LANES, w * scale[v],
                                  columns - v * LANES);
                }
        }
    }
}

static void expand(const NBitsLayout *layout, const char *panel, float *y, int64_t stride,
                   int64_t columns) {
    if (layout->has_levels) expand_bits(layout, panel, y, stride, columns, LEVELS);
    else if (layout->bits == 4) expand_bits(layout, panel, y, stride, columns, NIBBLES);
    else expand_bits(layout, panel, y, stride, columns, BYTES);
}

// Activations quantised to int8

#if HAS_BYTE_DOT || defined(X86)

#if HAS_BYTE_DOT
#define INTEGER_BITS 8
#define INTEGER_BLOCK 128
INLINE vi sum_begin(vi start) { return start; }
INLINE vi sum_step(vi sum, vi w, vi x) { return vi_dot_bytes(sum, w, x); }
INLINE vi sum_end(vi sum, vi start) { return (void)start, vi_settled(sum); }
#else
// 32 products of a nibble and an int8 fit into a pair of int16, so nothing saturates.
#define INTEGER_BITS 4
#define INTEGER_BLOCK 32
INLINE vi sum_begin(vi start) { return (void)start, vi_set(0); }
INLINE vi sum_step(vi sum, vi w, vi x) {
    return vi_settled((vi)X86(add_epi16)((vbits)sum, X86(maddubs_epi16)((vbits)w, (vbits)x)));
}
INLINE vi sum_end(vi sum, vi start) { return vi_dot_pairs(start, sum, vi_set(0x10001)); }
#endif

// A small integer added to this float's bits adds itself to its value, which saves a conversion.
#define CARRIER 0x1.8p23f
#define CARRIER_BITS 0x4B400000
#define LOW_NIBBLES 0x0F0F0F0F

typedef int8_t sixteen __attribute__((vector_size(16)));

INLINE vf load_or_zero(const float *x, int64_t left) {
    return left > 0 ? vf_load_upto(x, left) : vf_zero();
}

INLINE void quantise_block(const float *x, int64_t left, char *y, const int block, int bits) {
    vf largest = vf_zero(), sums = vf_zero();
    for (int i = 0; i < block; i += LANES)
        largest = vf_at_least(largest, vf_abs(load_or_zero(x + i, left - i)));
    // With two bits to spare, the scale's product with the carrier is exact.
    float scale = ((vf)((vi)vf_set(vf_largest(largest) * (1.0f / 127)) & ~3))[0];
    const float inverse = scale >= 0x1p-126f ? 1 / scale : 0;
    int8_t *quantised = (int8_t *)y + sizeof(BlockHeader);
    for (int i = 0; i < block; i += LANES) {
        vf quant = vf_round(load_or_zero(x + i, left - i) * inverse);
        vi_store_bytes(quantised + i, vf_truncate(quant));
        sums += quant;
    }
    // A word's low nibbles hold its even positions, and its high nibbles the odd ones.
    if (bits == 4)
        for (int i = 0; i < block; i += 16) {
            sixteen s;
            memcpy(&s, quantised + i, 16);
            s = __builtin_shufflevector(s, s, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
            memcpy(quantised + i, &s, 16);
        }
    float sum = vf_sum(sums);
    if (sum != sum) scale = sum, sum = 0;
    const int middle = bits == 8 && BYTE_DOT_SIGNED ? 0 : 1 << (bits - 1);
    const int32_t start = CARRIER_BITS - middle * (int32_t)sum;
    const BlockHeader header = {scale, -CARRIER * scale, -sum * scale, start};
    memcpy(y, &header, sizeof header);
}

static void quantise(const float *x, int64_t depth, char *y, int block, int bits) {
    for (int64_t k = 0; k < depth; k += block, y += sizeof(BlockHeader) + block) {
        if (block == 32 && k + 32 <= depth) quantise_block(x + k, 32, y, 32, bits);
        else quantise_block(x + k, depth - k, y, block, bits);
    }
}

// Adds `steps` words of each row's quantised values, from byte `k` on.
INLINE const char *add_products(const char *words, const char *const *x, int64_t k,
                                vi sums[][VECTORS], const int steps, const int rows,
                                const int form) {
    UNROLLED_FOR (int i = 0; i < steps; i++) {
        const int is_high = form == NIBBLES && i % 2;
        vi w[VECTORS];
        if (form < SPREAD_NIBBLES && !is_high) fetch_ahead(words);
        EACH_VECTOR {
            w[v] = vi_load(words + v * sizeof(vi));
            if (form == NIBBLES) w[v] = (is_high ? w[v] >> 4 : w[v]) & LOW_NIBBLES;
            if (form == BYTES && BYTE_DOT_SIGNED) w[v] ^= (int32_t)0x80808080;
        }
        if (form != NIBBLES || is_high) words += STEP_SIZE;
        EACH_ROW {
            vi word = vi_spread(x[r] + k + 4 * i);
            EACH_VECTOR sums[r][v] = sum_step(sums[r][v], w[v], word);
        }
    }
    return words;
}

INLINE void integer_tile(const NBitsProduct *p, const char *panel, int64_t row, int64_t column,
                         const int rows, const int form) {
    NBitsLayout layout = p->layout;
    if (form == SPREAD_COMMON) layout.block = 32, layout.has_zeros = 0;
    if (form >= SPREAD_NIBBLES) {
        layout.factors = FACTORS_FLOAT32;
        layout.header_size = (1 + layout.has_zeros) * STEP_SIZE;
    }
    const char *x[TILE_ROWS];
    vf totals[TILE_ROWS][VECTORS];
    vi sums[TILE_ROWS][VECTORS];
    EACH_ROW {
        x[r] = p->x + (row + r) * p->x_stride;
        EACH_VECTOR totals[r][v] = vf_zero();
    }
#define HEADER(r) ((const BlockHeader *)x[r])
    for (int64_t b = 0; b < layout.blocks; b++) {
        const char *header = panel;
        const int steps = form == SPREAD_COMMON ? 8 : form == NIBBLES ? 2 : 1;
        if (form < SPREAD_NIBBLES) fetch_ahead(panel);
        panel += layout.header_size;
        EACH_ROW EACH_VECTOR sums[r][v] = sum_begin(vi_set(HEADER(r)->start));
        int64_t k = 0;
        do
            panel =
                add_products(panel, x, k + (int64_t)sizeof(BlockHeader), sums, steps, rows, form);
        while ((k += 4 * steps) != layout.block);
        vf scale[VECTORS];
        EACH_VECTOR scale[v] = load_factors(&layout, header, v);
        EACH_ROW EACH_VECTOR {
            vf sum = (vf)sum_end(sums[r][v], vi_set(HEADER(r)->start));
            sum = vf_fma(sum, vf_set(HEADER(r)->scale), vf_set(HEADER(r)->scaled_start));
            totals[r][v] = vf_fma(sum, scale[v], totals[r][v]);
        }
        if (layout.has_zeros) EACH_VECTOR {
                const vf zero = load_factors(&layout, header, VECTORS + v) * scale[v];
                EACH_ROW totals[r][v] = vf_fma(zero, vf_set(HEADER(r)->scaled_sum), totals[r][v]);
            }
        EACH_ROW x[r] += sizeof(BlockHeader) + layout.block;
    }
    write_tile(p, totals, row, column, rows);
}

DEFINE_TILES(integer_tile, NIBBLES)
DEFINE_TILES(integer_tile, SPREAD_NIBBLES)
DEFINE_TILES(integer_tile, SPREAD_COMMON)
#if INTEGER_BITS == 8
DEFINE_TILES(integer_tile, BYTES)
#endif

static void spread_nibbles(const NBitsLayout *layout, const char *panel, char *spread) {
    for (int64_t b = 0; b < layout->blocks; b++) {
        for (int i = 0; i < (1 + layout->has_zeros) * VECTORS; i++, spread += sizeof(vf))
            vf_store((float *)spread, load_factors(layout, panel, i));
        panel += layout->header_size;
        for (int k = 0; k < layout->block; k += 8, panel += STEP_SIZE, spread += 2 * STEP_SIZE) {
            fetch_ahead(panel);
            EACH_VECTOR {
                vi word = vi_load(panel + v * sizeof(vi));
                vi_store(spread + v * sizeof(vi), word & LOW_NIBBLES);
                vi_store(spread + STEP_SIZE + v * sizeof(vi), word >> 4 & LOW_NIBBLES);
            }
        }
    }
}

static void multiply_quantised(const NBitsProduct *p, const char *panel, int64_t row, int64_t rows,
                               int64_t column, char *scratch) {
#if INTEGER_BITS == 8
    if (p->layout.bits == 8) return run_tiles(p, integer_tile_BYTES, panel, row, rows, column);
#endif
    if (rows <= 2 * TILE_ROWS) return run_tiles(p, integer_tile_NIBBLES, panel, row, rows, column);
    spread_nibbles(&p->layout, panel, scratch);
    const int is_common = p->layout.block == 32 && !p->layout.has_zeros;
    Tile *const *tiles = is_common ? integer_tile_SPREAD_COMMON : integer_tile_SPREAD_NIBBLES;
    run_tiles(p, tiles, scratch, row, rows, column);
}

#define INTEGER_OPS INTEGER_BITS, INTEGER_BLOCK, quantise, multiply_quantised
#else
#define INTEGER_OPS 0, 0, NULL, NULL
#endif

const NBitsGemmOps TARGETED(n_bits_gemm) = {
    VECTORS * LANES, TILE_ROWS, INTEGER_OPS, multiply_floats, expand,
};
