// Also built for: avx512vnni avxvnni neondot neoni8mm
#include "integer_gemm.h"

#include "../vec/integer.h"
#include "integer_pack.h"
#include "integer_winograd.h"

#define TILE_ROWS 6
#define EPILOGUE_ROWS 18  // few enough to be in the first-level cache still
#define CACHE_LINE 64
#define EACH_VECTOR UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++)

#if HAS_BYTE_DOT
#define VALUE_SIZE 1
#define dot vi_dot_bytes
#elif defined(X86) && LANES == 8
#include "integer_excess.h"
#define HAS_EXCESS 1
#define VALUE_SIZE 1
#define dot dot_safe_bytes
#else
#define VALUE_SIZE 2
#define dot vi_dot_pairs
#endif

#if defined(__ARM_FEATURE_MATMUL_INT8)
typedef vi Sums;
typedef uint8_t Operand;
#define MATRIX_STEP(sums, a, b) (vi) vmmlaq_s32((int32x4_t)(sums), (int8x16_t)(a), (int8x16_t)(b))
#define DOT_STEP(sums, a, b) vi_dot_bytes(sums, (vi)(a), (vi)(b))
#include "../vec/two_by_two.h"
#endif

// Sums of Winograd tiles start from zero and have a single run.
enum { DENSE, DEPTHWISE, WINOGRAD, PAIRS, FORMS };

typedef vi Strip[STRIP_VECTORS];

// What a tile multiplies.
typedef struct {
    const Strip *start;
    const uint8_t *const *x;
    int64_t shift;
    const int64_t *runs;
    int64_t run_count, run_steps;
    const char *panel;
    const char *upcoming;  // the next panel, fetched a little with each step
    int64_t upcoming_step;
} Tile;

// What turns the sums of a panel's columns into outputs.
typedef struct {
    Strip start;
    vf scale[STRIP_VECTORS], bias[STRIP_VECTORS];
    int known;    // of bytes, if the strip is full
    int repeats;  // how many of the output's rows of bytes fill a strip exactly, or 1
} Columns;

INLINE void accumulate(Tile *tile, Strip *results, const int stride, const int rows,
                       const int vectors, const int form) {
    const uint8_t *x[TILE_ROWS];
    vi sums[TILE_ROWS][STRIP_VECTORS], w[STRIP_VECTORS];
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        x[r] = tile->x[r] + tile->shift;
        // Loading is free here, while copying a register may take a multiplier's slot.
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[r][v] = form == WINOGRAD ? vi_set(0) : ((const volatile vi *)tile->start)[v];
    }
    const char *panel = tile->panel, *upcoming = tile->upcoming;
    const int64_t upcoming_step = tile->upcoming_step, *run = tile->runs;
    do {
        int64_t k = form == WINOGRAD ? 0 : *run;
        const int64_t end = k + 4 * tile->run_steps;
#if HAS_EXCESS
        if (form == DENSE) {
            for (; k < end - 4; k += 8, panel += 2 * vectors * sizeof(vi)) {
                __builtin_prefetch(upcoming, 0, 2);
                upcoming += upcoming_step;
                add_two_steps(sums, x, k, panel, rows, vectors);
            }
            if (k == end) continue;
        }
#elif defined(MATRIX_STEP)
        if (form == DENSE && rows > 1 && tile->run_steps > 1) {
            const int64_t steps = tile->run_steps & ~1;
            add_steps_in_twos(sums, x, k, panel, steps, rows, vectors);
            k += 4 * steps, panel += steps * vectors * sizeof(vi);
            if (k == end) continue;
        }
#endif
        do {
            UNROLLED_FOR (int v = 0; v < vectors; v++) w[v] = vi_load(panel + v * sizeof(vi));
            panel += vectors * sizeof(vi);
            if (form == DEPTHWISE) {
                UNROLLED_FOR (int r = 0; r < rows; r++)
                    UNROLLED_FOR (int v = 0; v < vectors; v++)
                        sums[r][v] =
                            vi_dot_pairs(sums[r][v], vi_load_bytes(x[r] + k + v * LANES), w[v]);
                break;
            }
            __builtin_prefetch(upcoming, 0, 2);
            upcoming += upcoming_step;
            UNROLLED_FOR (int r = 0; r < rows; r++) {
                vi word = vi_spread(x[r] + k);
                UNROLLED_FOR (int v = 0; v < vectors; v++)
                    sums[r][v] = form == DENSE ? dot(sums[r][v], word, w[v])
                                               : vi_dot_pairs(sums[r][v], word, w[v]);
            }
        } while ((k += 4) != end);
    } while (form != WINOGRAD && ++run != tile->runs + tile->run_count);
#if HAS_EXCESS
    if (form == DENSE) add_excess(sums, x, tile->runs, panel, rows, vectors);
#endif
    tile->upcoming = upcoming;
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) results[r * stride][v] = vi_settled(sums[r][v]);
}

#if HAS_EXCESS
#define OWN_PAIRS(F, ...) F(PAIRS, __VA_ARGS__)
#define DENSE_FORM(p) (p->in_pairs ? PAIRS : DENSE)
#else
#define OWN_PAIRS(F, ...)
#define DENSE_FORM(p) DENSE
#endif
#define EACH_FORM(F, ...) \
    F(DENSE, __VA_ARGS__) \
    F(DEPTHWISE, __VA_ARGS__) F(WINOGRAD, __VA_ARGS__) OWN_PAIRS(F, __VA_ARGS__)
#define EACH_HEIGHT(F, vectors) \
    EACH_FORM(F, 1, vectors)    \
    EACH_FORM(F, 2, vectors)    \
    EACH_FORM(F, 3, vectors)    \
    EACH_FORM(F, 4, vectors) EACH_FORM(F, 5, vectors) EACH_FORM(F, 6, vectors)
#if STRIP_VECTORS == 4
#define EACH_SHAPE(F) EACH_HEIGHT(F, 1) EACH_HEIGHT(F, 2) EACH_HEIGHT(F, 3) EACH_HEIGHT(F, 4)
#else
#define EACH_SHAPE(F) EACH_HEIGHT(F, 1) EACH_HEIGHT(F, 2)
#endif
#define DEFINE(form, rows, vectors)                                                    \
    static void form##_##rows##x##vectors(Tile *tile, Strip *sums) {                   \
        accumulate(tile, sums, form == WINOGRAD ? POSITIONS : 1, rows, vectors, form); \
    }
#define LIST(form, rows, vectors) [form][vectors - 1][rows - 1] = form##_##rows##x##vectors,
EACH_SHAPE(DEFINE)
typedef void Accumulate(Tile *, Strip *sums);
static Accumulate *const ACCUMULATE[FORMS][STRIP_VECTORS][TILE_ROWS] = {EACH_SHAPE(LIST)};

// Tiles of nearly equal height: a low one cannot hide the multiplier's latency.
typedef struct {
    int vectors, tiles, height, taller;
    int64_t step_size, upcoming_step;
} Tiling;

INLINE Tiling tiling_of(const IntegerBlock *block) {
    const int vectors = (int)(block->columns + LANES - 1) / LANES, rows = (int)block->rows;
    const int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, step_size = vectors * (int)sizeof(vi);
    const int share = (step_size + tiles - 1) / tiles;
    return (Tiling){vectors,      tiles,     rows / tiles,
                    rows % tiles, step_size, share < CACHE_LINE ? share : CACHE_LINE};
}

INLINE void load_columns(const IntegerProduct *p, const IntegerBlock *block, Columns *c) {
    vf largest = vf_set(256 * (p->sum.first_weight + p->sum.second_weight));
    const int is_narrow = p->output == OUTPUT_BYTES && block->columns == p->columns &&
                          (p->columns == LANES || p->columns == STRIP / 2);
    c->repeats = is_narrow ? STRIP / (int)p->columns : 1;
    EACH_VECTOR {
        const int64_t at = is_narrow ? v * LANES & (p->columns - 1) : block->column + v * LANES;
        c->start[v] = vi_subtract_product(vi_set(0), vi_load(p->weight_sums + at), p->x_zero);
        c->scale[v] = vf_load(p->scales + at) * p->x_scale;
        c->bias[v] = vf_load(p->bias + at);
        largest = vf_at_least(largest, vf_abs(c->scale[v]) * 0x1p31f + vf_abs(c->bias[v]));
    }
    c->known = ANY_VALUES;
    if (block->columns < STRIP || vmask_any(vf_less(vf_set(0x1p30f), largest))) return;
    const int plain =
        p->residual ? is_plain(p->sum.bounds) && !p->sum.second_flip : is_plain(p->bounds);
    c->known = plain ? PLAIN : BOUNDED;
}

INLINE vf rescaled(const Columns *c, const Strip sums, int v) {
    return vf_fma(vf_from_int(sums[v]), c->scale[v], c->bias[v]);
}

// These write `rows` x `n` values, from position `at` of the output on.

INLINE void write_floats(const IntegerProduct *p, const Columns *restrict c, Strip *sums,
                         int64_t at, int rows, int64_t n) {
    const Epilogue none = {.low = -INFINITY, .high = INFINITY};
    const Epilogue epilogue = p->epilogue ? *p->epilogue : none;
    const int64_t stride = p->columns;
    float *y = p->y;
    for (int r = 0; r < rows; r++, at += stride)
        EACH_VECTOR if (n > v * LANES)
            store_output(&epilogue, y, at + v * LANES, rescaled(c, sums[r], v), n - v * LANES);
}

INLINE void write_bytes(const IntegerProduct *restrict p, const Columns *restrict c, Strip *sums,
                        int64_t at, int rows, int64_t n, const int known, const int adds) {
    const vf low = vf_set((float)(p->bounds.low - p->bounds.zero));
    const vf high = vf_set((float)(p->bounds.high - p->bounds.zero));
    UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++, at += p->columns) {
        if (r == rows) break;
        vf x[STRIP_VECTORS];
        EACH_VECTOR x[v] = rescaled(c, sums[r], v);
        if (adds) {
            EACH_VECTOR x[v] = vf_round(vf_clamp(x[v], low, high));
            store_byte_sum((uint8_t *)p->y + at, x, p->residual + at, p->sum, n, known);
        } else {
            store_quantised((uint8_t *)p->y + at, x, p->bounds, n, known);
        }
    }
}

// The commonest tiles turn their sums into bytes without storing them first.
typedef void ByteTiles(const IntegerProduct *, const Columns *, Tile *, int64_t at, int count);

INLINE void byte_tiles(const IntegerProduct *shared, const Columns *c, Tile *tile, int64_t at,
                       int count, const int rows, const int known, const int adds) {
    for (; count > 0; count--, tile->x += rows, at += rows * shared->columns) {
        const IntegerProduct *p = shared;
        const uint8_t *touched_next = (adds ? p->residual : (uint8_t *)p->y) + at;
        UNROLLED_FOR (int r = 0; r < rows; r++) __builtin_prefetch(touched_next + r * p->columns);
        Strip sums[TILE_ROWS];
        accumulate(tile, sums, 1, rows, STRIP_VECTORS, DENSE);
        // Or the factors would be loaded once, into registers that the sums need.
        __asm__ volatile("" : "+r"(p), "+r"(c));
        write_bytes(p, c, sums, at, rows, STRIP, known, adds);
    }
}

#define EACH_BYTE_TILE(F) \
    F(BOUNDED, 0, 5)      \
    F(BOUNDED, 0, 6)      \
    F(BOUNDED, 1, 5) F(BOUNDED, 1, 6) F(PLAIN, 0, 5) F(PLAIN, 0, 6) F(PLAIN, 1, 5) F(PLAIN, 1, 6)
#define DEFINE_BYTE_TILE(known, adds, rows)                                                    \
    static void known##_##adds##_##rows(const IntegerProduct *p, const Columns *c, Tile *tile, \
                                        int64_t at, int count) {                               \
        byte_tiles(p, c, tile, at, count, rows, known, adds);                                  \
    }
#define LIST_BYTE_TILE(known, adds, rows) [known][adds][rows] = known##_##adds##_##rows,
EACH_BYTE_TILE(DEFINE_BYTE_TILE)
static ByteTiles *const BYTE_TILES[PLAIN + 1][2][TILE_ROWS + 1] = {EACH_BYTE_TILE(LIST_BYTE_TILE)};

// Several rows make one strip.
INLINE void write_narrow_bytes(const IntegerProduct *p, const Columns *c, Strip *sums, int64_t at,
                               int rows, const int repeats) {
    const int vectors = STRIP_VECTORS / repeats;
    for (int r = 0; r < rows; r += repeats, at += STRIP) {
        Strip joined;
        EACH_VECTOR joined[v] = sums[r + v / vectors < rows ? r + v / vectors : r][v % vectors];
        const int64_t n = (rows - r) * p->columns;
        if (p->residual) write_bytes(p, c, &joined, at, 1, n, ANY_VALUES, 1);
        else write_bytes(p, c, &joined, at, 1, n, ANY_VALUES, 0);
    }
}

static void write_rows(const IntegerProduct *p, const Columns *c, Strip *sums, int64_t at, int rows,
                       int64_t n) {
    if (p->output == OUTPUT_BYTES) {
        if (c->repeats == 2) write_narrow_bytes(p, c, sums, at, rows, 2);
        else if (c->repeats > 2) write_narrow_bytes(p, c, sums, at, rows, STRIP_VECTORS);
        else if (p->residual) write_bytes(p, c, sums, at, rows, n, ANY_VALUES, 1);
        else if (c->known == PLAIN) write_bytes(p, c, sums, at, rows, STRIP, PLAIN, 0);
        else write_bytes(p, c, sums, at, rows, n, ANY_VALUES, 0);
    } else if (p->output == OUTPUT_FLOATS) {
        if (n == STRIP) write_floats(p, c, sums, at, rows, STRIP);
        else write_floats(p, c, sums, at, rows, n);
    } else {
        for (int r = 0; r < rows; r++, at += p->columns)
            EACH_VECTOR if (n > v * LANES)
                vf_store_upto((float *)p->y + at + v * LANES, (vf)sums[r][v], n - v * LANES);
    }
}

INLINE void finish_epilogue(const IntegerProduct *p, const IntegerBlock *block, int64_t row,
                            int64_t rows) {
    if (p->epilogue && p->epilogue->rest)
        p->epilogue->rest(p->epilogue, (float *)p->y + row * p->columns + block->column, p->columns,
                          row, rows, block->column, block->columns);
}

static void multiply(const IntegerProduct *p, const IntegerBlock *block) {
    const Tiling tiling = tiling_of(block);
    Strip sums[TILE_ROWS];
    Columns columns;
    load_columns(p, block, &columns);
    if (tiling.vectors < STRIP_VECTORS) memset(sums, 0, sizeof sums);
    Tile tile = {
        (const Strip *)&columns.start,
        block->x,
        block->shift,
        p->runs,
        p->run_count,
        p->run_steps,
        block->panel,
        block->panel + block->panel_size,
        tiling.upcoming_step,
    };
#if HAS_EXCESS  // two steps fetch once, and there is more to fetch
    tile.upcoming_step = 2 * block->panel_size / (tiling.tiles * p->run_count * p->run_steps) + 1;
    if (tile.upcoming_step > CACHE_LINE) tile.upcoming_step = CACHE_LINE;
#endif
    const int is_direct =
        p->output == OUTPUT_BYTES && !p->depthwise && !p->weight_zeros && !p->in_pairs;
    ByteTiles *const *by_height = BYTE_TILES[is_direct ? columns.known : ANY_VALUES][!!p->residual];
    if (by_height[tiling.height]) {
        const int64_t at = block->row * p->columns + block->column;
        const int64_t taller_rows = tiling.taller * (tiling.height + 1);
        if (tiling.taller) by_height[tiling.height + 1](p, &columns, &tile, at, tiling.taller);
        by_height[tiling.height](p, &columns, &tile, at + taller_rows * p->columns,
                                 tiling.tiles - tiling.taller);
        return;
    }
    int64_t done = 0, finished = 0;
    for (int t = 0; t < tiling.tiles; t++) {
        const int rows = tiling.height + (t < tiling.taller);
        const int64_t at = (block->row + done) * p->columns + block->column;
        ACCUMULATE[p->depthwise ? DEPTHWISE : DENSE_FORM(p)][tiling.vectors - 1][rows - 1](&tile,
                                                                                           sums);
        if (p->weight_zeros)
            for (int r = 0; r < rows; r++) EACH_VECTOR {
                    vi zeros = vi_load(p->weight_zeros + block->column + v * LANES);
                    sums[r][v] = vi_subtract_product(sums[r][v], zeros, block->row_sums[done + r]);
                }
        write_rows(p, &columns, sums, at, rows, block->columns);
        done += rows, tile.x += rows;
        if (done - finished >= EPILOGUE_ROWS || done == block->rows) {
            finish_epilogue(p, block, block->row + finished, done - finished);
            finished = done;
        }
    }
}

static void transform_tiles(const Winograd *winograd, const IntegerBlock *block) {
    const Winograd s = *winograd;
    for (int64_t r = 0; r < block->rows; r++)
        for (int64_t c = 0; c < s.channels; c += 2 * LANES)
            transform_tile(block->x[r] + c, s.line_stride, s.channels,
                           s.inputs + r * POSITIONS * s.position_size + 2 * c, s.position_size);
}

static void multiply_positions(const Winograd *s, const IntegerBlock *block, Tiling tiling) {
    const int64_t steps = (s->channels + 1) / 2;
    const uint8_t *x[TILE_ROWS];
    for (int r = 0; r < TILE_ROWS; r++) x[r] = s->inputs + r * POSITIONS * s->position_size;
    Tile tile = {
        .x = x, .run_steps = steps, .panel = block->panel, .upcoming_step = tiling.upcoming_step};
    for (int position = 0; position < POSITIONS; position++) {
        const char *next = tile.upcoming = tile.panel + steps * tiling.step_size;
        for (int t = 0, done = 0; t < tiling.tiles; t++) {
            const int rows = tiling.height + (t < tiling.taller);
            tile.shift = (done * POSITIONS + position) * s->position_size;
            Strip *sums = (Strip *)s->products + done * POSITIONS + position;
            ACCUMULATE[WINOGRAD][tiling.vectors - 1][rows - 1](&tile, sums);
            done += rows;
        }
        tile.panel = next;
    }
}

static void multiply_winograd(const IntegerProduct *p, const Winograd *s,
                              const IntegerBlock *block) {
    const Tiling tiling = tiling_of(block);
    const int64_t across = (s->width + TILE_OUTPUTS - 1) / TILE_OUTPUTS;
    const int64_t down = (s->height + TILE_OUTPUTS - 1) / TILE_OUTPUTS;
    Strip sums[TILE_OUTPUTS * TILE_OUTPUTS] = {{{0}}};
    Columns columns;
    load_columns(p, block, &columns);
    multiply_positions(s, block, tiling);
    for (int64_t r = 0; r < block->rows; r++) {
        const int64_t index = block->row + r, image = index / across / down;
        const int64_t top = index / across % down * TILE_OUTPUTS;
        const int64_t left = index % across * TILE_OUTPUTS;
        const int pixels = s->width - left < TILE_OUTPUTS ? (int)(s->width - left) : TILE_OUTPUTS;
        for (int v = 0; v < tiling.vectors; v++)
            recover_sums((Strip *)s->products + r * POSITIONS, v, columns.start[v], sums);
        for (int i = 0; i < TILE_OUTPUTS && top + i < s->height; i++) {
            const int64_t row = (image * s->height + top + i) * s->width + left;
            write_rows(p, &columns, sums + i * TILE_OUTPUTS, row * p->columns + block->column,
                       pixels, block->columns);
            finish_epilogue(p, block, row, pixels);
        }
    }
}

static void convert(const uint8_t *restrict x, uint8_t *restrict y, int64_t n, int flip, int size) {
    if (size == 2)
        for (int64_t i = 0; i < n; i++) ((uint16_t *)y)[i] = (uint8_t)(x[i] ^ flip);
    else if (flip)
        for (int64_t i = 0; i < n; i++) y[i] = x[i] ^ 0x80;
    else memcpy(y, x, (size_t)n);
}

static void fill(uint8_t *y, int64_t n, int value, int size) {
    if (size == 2)
        for (int64_t i = 0; i < n; i++) ((uint16_t *)y)[i] = (uint16_t)value;
    else memset(y, value, (size_t)n);
}

static void sum_rows(const IntegerProduct *p, const IntegerBlock *block, int64_t run_length) {
    const int64_t size = run_length * VALUE_SIZE, last = (size - 1) / sizeof(vi) * sizeof(vi);
    const vi ones = vi_set(VALUE_SIZE == 1 ? 0x01010101 : 0x00010001);
    vi last_ones = ones;
    memset((char *)&last_ones + (size - last), 0, sizeof(vi) - (size_t)(size - last));
    for (int64_t r = 0; r < block->rows; r++) {
        vi sum = vi_set(0);
        for (int64_t i = 0; i < p->run_count; i++) {
            const uint8_t *run = block->x[r] + block->shift + p->runs[i];
            for (int64_t k = 0; k < last; k += sizeof(vi)) sum = dot(sum, vi_load(run + k), ones);
            sum = dot(sum, vi_load(run + last), last_ones);
        }
        block->row_sums[r] = vi_sum(sum);
    }
}

const IntegerGemmOps TARGETED(integer_gemm) = {
    .lanes = LANES,
    .panel_width = STRIP,
    .tile_rows = TILE_ROWS,
    .value_size = VALUE_SIZE,
    .signed_x = BYTE_DOT_SIGNED,
    .has_byte_dot = HAS_BYTE_DOT,
    .multiply = multiply,
    .transform_tiles = transform_tiles,
    .multiply_winograd = multiply_winograd,
    .convert = convert,
    .fill = fill,
    .sum_rows = sum_rows,
    .pack_quickly = pack_quickly,
#if HAS_EXCESS
    .pack_with_excess = pack_with_excess,
#endif
};
