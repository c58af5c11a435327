#include "typed_gemm.h"

#include "vec/doubles.h"

// The helpers take `kind` as a constant. They hold every kind's lanes in a `vf`.

enum {
    TILE_ROWS = 6,
    TILE_VECTORS = REGISTERS / 8,
    PACKED_DEPTH = 128,  // of a panel that is copied, to stay in the first-level cache
    STREAMED_DEPTH = 16  // rows of b that are read side by side, where it is not
};

typedef uint32_t Wholes32 __attribute__((vector_size(sizeof(vf))));

INLINE int item_size(GemmKind kind) { return kind == WHOLES_32 ? 4 : 8; }
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE vf multiply_add(GemmKind kind, vf a, vf b, vf sum) {
    if (kind == REALS) return (vf)vd_fma((vd)a, (vd)b, (vd)sum);
    if (kind == WHOLES_32) return (vf)((Wholes32)a * (Wholes32)b + (Wholes32)sum);
    return (vf)((vd_bits)a * (vd_bits)b + (vd_bits)sum);
}

INLINE vf spread(GemmKind kind, const char *p) {
    if (kind == REALS) return (vf)vd_set(*(const double *)p);
    return kind == WHOLES_32 ? (vf)((Wholes32){0} + *(const uint32_t *)p)
                             : (vf)((vd_bits){0} + *(const uint64_t *)p);
}

// `bytes` remain, which may be more than a vector.
INLINE vf load(const char *p, int64_t bytes) { return vf_load_upto((const float *)p, bytes / 4); }

// A strip of c, over part of the depth. Here all distances are in bytes.
typedef struct {
    const char *a, *b;
    char *c;
    int64_t depth, a_stride, b_stride, c_stride, width;
    int adds;
} Strip;

// `given` of the `rows` exist. A tile of one vector may be narrower than that.
INLINE void tile(GemmKind kind, int rows, int vectors, const Strip s, int64_t first, int given) {
    const int64_t bytes = vectors == 1 ? s.width : (int64_t)sizeof(vf);
    const char *a[TILE_ROWS], *b = s.b;
    vf sums[TILE_ROWS][TILE_VECTORS], weights[TILE_VECTORS];
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        const int64_t row = first + least(r, given - 1);
        a[r] = s.a + row * s.a_stride;
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[r][v] = s.adds ? load(s.c + row * s.c_stride + v * sizeof(vf), bytes) : vf_zero();
    }
    for (int64_t k = 0; k < s.depth; k++, b += s.b_stride) {
        UNROLLED_FOR (int v = 0; v < vectors; v++) weights[v] = load(b + v * sizeof(vf), bytes);
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            const vf value = spread(kind, a[r] + k * item_size(kind));
            UNROLLED_FOR (int v = 0; v < vectors; v++)
                sums[r][v] = multiply_add(kind, value, weights[v], sums[r][v]);
        }
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            if (r < given)
                vf_store_upto((float *)(s.c + (first + r) * s.c_stride) + v * LANES, sums[r][v],
                              bytes / 4);
}

INLINE void tiles(GemmKind kind, int vectors, const Strip s, int64_t rows) {
    int64_t row = 0;
    for (; rows - row > 2; row += TILE_ROWS)
        tile(kind, TILE_ROWS, vectors, s, row, least(rows - row, TILE_ROWS));
    for (; row < rows; row++) tile(kind, 1, vectors, s, row, 1);
}

INLINE void pack(int item, char *panel, const char *b, const TypedProduct *p, const Strip *s) {
    if (p->n_stride == 1)
        for (int64_t k = 0; k < s->depth; k++)
            for (int64_t at = 0; at < s->width; at += sizeof(vf))
                vf_store((float *)(panel + k * s->b_stride + at),
                         load(b + k * p->k_stride * item + at, s->width - at));
    else
        for (int64_t at = 0; at < s->width; at += item)
            for (int64_t k = 0; k < s->depth; k++)
                memcpy(panel + k * s->b_stride + at, b + at * p->n_stride + k * p->k_stride * item,
                       item);
}

INLINE void by_tiles(GemmKind kind, const TypedProduct *shared) {
    enum { FULL = TILE_VECTORS * sizeof(vf) };
    vf panel[PACKED_DEPTH * TILE_VECTORS];
    const TypedProduct p = *shared;
    const int item = item_size(kind);
    const int is_narrow = p.columns * item <= FULL;  // then b is a panel already
    const int packs = p.n_stride != 1 || (p.rows > 2 * TILE_ROWS && !is_narrow);
    const int64_t step = packs || is_narrow ? PACKED_DEPTH : STREAMED_DEPTH;
    Strip s = {.a_stride = p.depth * item, .c_stride = p.c_stride * item};
    for (int64_t k = 0; k < p.depth; k += step)
        for (int64_t at = 0; at < p.columns * item; at += s.width) {
            const int64_t left = p.columns * item - at;
            s.width = left >= FULL ? FULL : least(left, sizeof(vf));
            s.a = p.a + k * item, s.b = p.b + k * p.k_stride * item + at * p.n_stride;
            s.c = p.c + at, s.depth = least(step, p.depth - k), s.adds = k > 0;
            s.b_stride = packs ? FULL : p.k_stride * item;
            if (packs) pack(item, (char *)panel, s.b, &p, &s), s.b = (const char *)panel;
            if (s.width == FULL) tiles(kind, TILE_VECTORS, s, p.rows);
            else tiles(kind, 1, s, p.rows);
        }
}

INLINE void dot(GemmKind kind, const char *a, const char *b, int64_t bytes, char *c) {
    vf sums[4] = {0};
    int64_t at = 0;
    for (; at + (int64_t)sizeof sums <= bytes; at += sizeof sums)
        UNROLLED_FOR (int v = 0; v < 4; v++)
            sums[v] = multiply_add(kind, vf_load((const float *)(a + at) + v * LANES),
                                   vf_load((const float *)(b + at) + v * LANES), sums[v]);
    for (; at < bytes; at += sizeof(vf))
        sums[0] = multiply_add(kind, load(a + at, bytes - at), load(b + at, bytes - at), sums[0]);
#define ADD_UP(Lanes, T)                                                                         \
    {                                                                                            \
        const Lanes all = ((Lanes)sums[0] + (Lanes)sums[1]) + ((Lanes)sums[2] + (Lanes)sums[3]); \
        T total = 0;                                                                             \
        UNROLLED_FOR (size_t i = 0; i < sizeof all / sizeof(T); i++) total += all[i];            \
        *(T *)c = total;                                                                         \
    }
    if (kind == REALS) ADD_UP(vd, double)
    if (kind == WHOLES_32) ADD_UP(Wholes32, uint32_t)
    if (kind == WHOLES_64) ADD_UP(vd_bits, uint64_t)
}

INLINE void by_dots(GemmKind kind, const TypedProduct *shared) {
    const TypedProduct p = *shared;
    const int item = item_size(kind);
    for (int64_t n = 0; n < p.columns; n++)
        for (int64_t r = 0; r < p.rows; r++)
            dot(kind, p.a + r * p.depth * item, p.b + n * p.n_stride * item, p.depth * item,
                p.c + (r * p.c_stride + n) * item);
}

#define DEFINE(KIND)                                                          \
    static void tiles_of_##KIND(const TypedProduct *p) { by_tiles(KIND, p); } \
    static void dots_of_##KIND(const TypedProduct *p) { by_dots(KIND, p); }
DEFINE(REALS)
DEFINE(WHOLES_32)
DEFINE(WHOLES_64)

const TypedGemmOps TARGETED(typed_gemm) = {
    {tiles_of_REALS, tiles_of_WHOLES_32, tiles_of_WHOLES_64},
    {dots_of_REALS, dots_of_WHOLES_32, dots_of_WHOLES_64},
};
