// Defines `panel` and its tiles. The file that includes this says what MULTIPLY_ADD(a, b, sum) is.
#pragma once
#include "gemm_frame.h"

#define STEPS (LANES == 16 ? 2 : 4)  // of the depth loop, unrolled
#define STREAMS (LANES == 16 ? 8 : 4)
#define PAGE 4096
#define LINE 64
#define FETCHES 2  // for the lookahead, in those steps

INLINE void step(vf sums[][MAX_VECTORS], const float *const *a, int64_t k, const void *b,
                 int64_t at, int rows, int vectors, Format format) {
    vf weights[MAX_VECTORS];
    UNROLLED_FOR (int v = 0; v < vectors; v++) weights[v] = load_weights(b, at + v * LANES, format);
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        vf value = vf_set(a[r][k]);
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[r][v] = MULTIPLY_ADD(value, weights[v], sums[r][v]);
    }
}

INLINE void tile(const Panel *p, int64_t row, const Fetcher *fetcher, int rows, int vectors,
                 Format format) {
    // Few narrow sums would wait on themselves, so successive steps add to spare copies in turn.
    const int copies = LANES == 16 || rows * vectors > 4 ? 1 : rows * vectors > 2 ? 2 : 4;
    vf sums[MAX_ROWS][MAX_VECTORS];
    UNROLLED_FOR (int copy = 0; copy < copies; copy++)
        EACH_SUM sums[copy * rows + r][v] = vf_zero();
    if (p->is_cold && (p->addend != p->c || p->bias))  // otherwise something has fetched these
        fetch_outputs(p, row, rows, vectors);

    const int64_t width = vectors * LANES, depth = p->depth, fetch_step = fetcher->step;
    const int64_t row_bytes = width * (format == FORMAT_FLOAT32 ? 4 : 2);
    const char *b = p->b, *fetch = fetcher->next;
    for (int64_t tap = 0; tap < p->taps; tap++) {
        const float *a[MAX_ROWS];
        if (p->table)
            UNROLLED_FOR (int r = 0; r < rows; r++)
                a[r] = p->table[tap * p->rows + row + r] + p->a_offset;
        else
            UNROLLED_FOR (int r = 0; r < rows; r++) a[r] = p->a + (row + r) * p->a_stride;
        int64_t k = 0;
        if (vectors > MAX_VECTORS / 2 && fetcher->stream) {
            const int64_t stream = fetcher->stream;
            for (int64_t i = 0; i < stream; i += STEPS)
                for (k = i; k < STREAMS * stream; k += stream)
                    UNROLLED_FOR (int s = 0; s < STEPS; s++)
                        step(sums + s % copies * rows, a, k + s, b + k * row_bytes, s * width, rows,
                             vectors, format);
            k = STREAMS * stream, b += k * row_bytes;
        }
#ifdef MATRIX_STEP
        if (rows > 1 && k == 0) {
            add_steps_in_twos(sums, a, 0, b, k = depth & ~1, rows, vectors);
            b += k * row_bytes;
        }
#endif
        // A first layer's taps, three colours of three pixels, are too short for a loop.
        if (LANES == 16 && rows == MAX_ROWS && vectors <= 2 && depth == 9) {
            UNROLLED_FOR (int s = 0; s < 9; s++) {
                if (s < 8) __builtin_prefetch(fetch, 0, 2), fetch += fetch_step;
                step(sums, a, s, b, s * width, rows, vectors, format);
            }
            b += 9 * row_bytes;
            continue;
        }
        const int64_t unrolled = copies > 1 && p->in_order ? 0 : depth;
        // With few rows, a line a step is not enough.
        if (LANES == 16 && vectors > MAX_VECTORS / 2 && fetch_step > LINE)
            for (; k < unrolled; k++, b += row_bytes, fetch += fetch_step) {
                UNROLLED_FOR (int at = 0; at < row_bytes; at += LINE)
                    __builtin_prefetch(fetch + at);
                step(sums, a, k, b, 0, rows, vectors, format);
            }
        for (; k + STEPS <= unrolled; k += STEPS, b += STEPS * row_bytes) {
            UNROLLED_FOR (int f = 0; f < FETCHES; f++, fetch += fetch_step)
                __builtin_prefetch(fetch, 0, 2);
            UNROLLED_FOR (int s = 0; s < STEPS; s++)
                step(sums + s % copies * rows, a, k + s, b, s * width, rows, vectors, format);
        }
        for (; k < depth; k++, b += row_bytes) step(sums, a, k, b, 0, rows, vectors, format);
    }

    UNROLLED_FOR (int copy = 1; copy < copies; copy++)
        EACH_SUM sums[r][v] += sums[copy * rows + r][v];
    store_tile(p, sums, row, rows, vectors);
}

DEFINE_TILES(UP_TO_8, one_vector, 1, FORMAT_FLOAT32)
DEFINE_TILES(UP_TO_6, full, MAX_VECTORS, FORMAT_FLOAT32)
#ifdef WITH_NARROW_WEIGHTS
DEFINE_TILES(UP_TO_6, full_bfloat16, MAX_VECTORS, FORMAT_BFLOAT16)
DEFINE_TILES(UP_TO_6, full_float16, MAX_VECTORS, FORMAT_FLOAT16)
#endif
#if MAX_VECTORS == 4
DEFINE_TILES(UP_TO_8, two_vectors, 2, FORMAT_FLOAT32)
DEFINE_TILES(UP_TO_8, three_vectors, 3, FORMAT_FLOAT32)
static const Tile *const by_vectors[] = {NULL, one_vector, two_vectors, three_vectors, full};
#else
static const Tile *const by_vectors[] = {NULL, one_vector, full};
#endif

static void panel(const Panel *p) {
    int vectors = (p->columns + LANES - 1) / LANES, height = ROWS_FOR(vectors);
    const Tile *tiles = by_vectors[vectors];
#ifdef WITH_NARROW_WEIGHTS
    if (p->format != FORMAT_FLOAT32)
        tiles = p->format == FORMAT_BFLOAT16 ? full_bfloat16 : full_float16;
#endif
    int64_t count = height == FULL_ROWS ? (p->rows + FULL_ROWS - 1) / FULL_ROWS
                                        : (p->rows + MAX_ROWS - 1) / MAX_ROWS;
    const int is_narrow = p->format != FORMAT_FLOAT32, is_wide = vectors > MAX_VECTORS / 2;
    const int64_t row_bytes = vectors * LANES * (is_narrow ? 2 : 4);
    const int64_t longest_step = LANES == 16 && is_wide ? row_bytes : LINE;
    // One tile is bound by memory. It reads several pages at once, if the hardware is faster that
    // way and the panel is long enough, and otherwise fetches what follows.
    if (count == 1 && p->is_cold && is_wide) {
        Fetcher fetcher = {p->b, 0, 0};
        if (p->has_streams && p->depth * row_bytes >= (is_narrow ? 8 : STREAMS) * PAGE)
            fetcher.stream = p->depth / (STREAMS * STEPS) * STEPS;
        else if (LANES == 16) fetcher.next += PAGE, fetcher.step = row_bytes;
        else fetcher.next += PAGE / 2, fetcher.step = STEPS * row_bytes / FETCHES;
        return tiles[p->rows](p, 0, &fetcher);
    }
    int64_t fetches = p->taps * (p->depth / STEPS * FETCHES);
    const int64_t usual_height = count > 1 && count < 4 ? (p->rows + count - 1) / count : height;
    int64_t step = (int64_t)(p->ahead->pace * (float)(usual_height * STEPS / FETCHES)) + 1;
    // One tile has no arithmetic to hide the fetching behind.
    step = count == 1 ? 0 : step < longest_step ? step : longest_step;
    run_tiles(p, tiles, height, count, step, fetches);
}
