// What surrounds the depth loop of every kind of tile: fetching ahead, storing the sums, and
// covering a panel's rows with tiles of nearly equal heights.
#pragma once
#include "gemm.h"
#include "vec/vec.h"

// The widest tile fills the registers: its sums, one row of b, and a broadcast value of a.
#define MAX_VECTORS (REGISTERS / 8)
#define FULL_ROWS 6
#define MAX_ROWS 8
#define ROWS_FOR(vectors) ((vectors) == MAX_VECTORS ? FULL_ROWS : MAX_ROWS)

INLINE vf load_weights(const void *b, int64_t at, Format format) {
    if (format == FORMAT_FLOAT32) return vf_load((const float *)b + at);
    const uint16_t *narrow = (const uint16_t *)b + at;
    return format == FORMAT_BFLOAT16 ? vf_load_bfloat16(narrow) : vf_load_float16(narrow);
}

INLINE void finish(const Panel *p, vf sums[][MAX_VECTORS], int64_t row, int rows, int vectors,
                   int last_lanes) {
#define LANES_OF(v) ((v) == vectors - 1 ? last_lanes : LANES)
#define EACH_SUM                            \
    UNROLLED_FOR (int r = 0; r < rows; r++) \
        UNROLLED_FOR (int v = 0; v < vectors; v++)
    int64_t stride = p->c_stride;
    if (p->scales) EACH_SUM sums[r][v] *= vf_load(p->scales + v * LANES);
    if (p->bias) {
        vf bias[MAX_VECTORS];
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            bias[v] = vf_load_upto(p->bias + v * LANES, LANES_OF(v));
        EACH_SUM sums[r][v] += bias[v];
    }
    if (p->addend) {
        const float *addend = p->addend + row * stride;
        EACH_SUM sums[r][v] += vf_load_upto(addend + r * stride + v * LANES, LANES_OF(v));
    }
    if (p->low > -INFINITY) {
        vf low = vf_set(p->low);
        EACH_SUM sums[r][v] = vf_at_least(sums[r][v], low);
    }
    if (p->high < INFINITY) {
        vf high = vf_set(p->high);
        EACH_SUM sums[r][v] = vf_at_most(sums[r][v], high);
    }
    float *c = p->c + row * stride;
    EACH_SUM vf_store_upto(c + r * stride + v * LANES, sums[r][v], LANES_OF(v));
}

INLINE void store_tile(const Panel *p, vf sums[][MAX_VECTORS], int64_t row, int rows, int vectors) {
    int last_lanes = p->columns - (vectors - 1) * LANES;
    if (last_lanes == LANES) finish(p, sums, row, rows, vectors, LANES);
    else finish(p, sums, row, rows, vectors, last_lanes & (LANES - 1));
}

INLINE void fetch_outputs(const Panel *p, int64_t row, int rows, int vectors) {
    const float *first = (p->addend ? p->addend : p->c) + row * p->c_stride;
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int at = 0; at < vectors * LANES; at += 16)
            __builtin_prefetch(first + r * p->c_stride + at, 1, 3);
}

typedef struct {
    const char *next;
    int64_t step;
    int64_t stream;  // if not 0, the depth is read in STREAMS parts of this length, side by side
} Fetcher;

// Hands a tile its share of the lookahead.
INLINE void take_share(Lookahead *ahead, Fetcher *fetcher, int64_t step, int64_t fetches) {
    int at = ahead->count - 1;
    fetcher->step = at < 0 ? 0 : step;
    if (at < 0) return;
    fetcher->next = ahead->next[at];
    ahead->next[at] += step * fetches;
    if ((ahead->left[at] -= step * fetches) <= 0) ahead->count--;
}

typedef void (*Tile)(const Panel *, int64_t row, const Fetcher *);

#define DEFINE_TILE(rows, name, vectors, format)                                            \
    static void tile_##name##_##rows(const Panel *p, int64_t row, const Fetcher *fetcher) { \
        tile(p, row, fetcher, rows, vectors, format);                                       \
    }
#define NAME_TILE(rows, name, ...) tile_##name##_##rows,
#define UP_TO_6(X, ...) \
    X(1, __VA_ARGS__)   \
    X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) X(5, __VA_ARGS__) X(6, __VA_ARGS__)
#define UP_TO_8(X, ...) UP_TO_6(X, __VA_ARGS__) X(7, __VA_ARGS__) X(8, __VA_ARGS__)
#define DEFINE_TILES(EACH, name, vectors, format) \
    EACH (DEFINE_TILE, name, vectors, format)     \
        static const Tile name[] = {NULL, EACH (NAME_TILE, name, 0)};

// `count` tiles, at most `height` high, each of which fetches `fetches` times `step` bytes ahead.
INLINE void run_tiles(const Panel *p, const Tile *tiles, int height, int64_t count, int64_t step,
                      int64_t fetches) {
    Fetcher fetcher = {p->b, 0, 0};
    // The last tiles share the shortfall, because a very low tile waits on its own sums.
    int64_t shortfall = count * height - p->rows;
    for (int64_t row = 0; count; count--) {
        int64_t cut = shortfall > 2 * (count - 1) ? (shortfall + count - 1) / count : 0;
        take_share(p->ahead, &fetcher, step, fetches);
        tiles[height - cut](p, row, &fetcher);
        row += height - cut, shortfall -= cut;
    }
}
