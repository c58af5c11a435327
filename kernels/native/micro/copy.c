// Strided copies and transposes, by element size.
#include "copy.h"

#include "runs.h"

INLINE void copy_rows(Plane p, int64_t target_step, int64_t source_step, int64_t bytes) {
    for (int64_t r = 0; r < p.rows.size; r++) {
        char *restrict to = p.target + r * p.rows.target;
        const char *restrict from = p.source + r * p.rows.source;
        for (int64_t c = 0; c < p.columns.size; c++)
            copy_run(to + c * target_step, from + c * source_step, bytes);
    }
}

INLINE void copy_sized(Plane p, int64_t bytes) {
    // With constant steps, the compiler vectorises fills, reversals and every second element.
    if (__builtin_constant_p(bytes) && p.columns.target == bytes) {
        if (p.columns.source == 0) return copy_rows(p, bytes, 0, bytes);
        if (bytes == 4 && p.columns.source == -4) return copy_rows(p, 4, -4, 4);
        if (bytes == 4 && p.columns.source == 8) return copy_rows(p, 4, 8, 4);
    }
    copy_rows(p, p.columns.target, p.columns.source, bytes);
}

// Each row is one run over and over, so what has been written can be copied at once.
static void repeat_runs(Plane p) {
    const int64_t total = p.columns.size * p.bytes;
    for (int64_t r = 0; r < p.rows.size; r++) {
        char *to = p.target + r * p.rows.target;
        memcpy(to, p.source + r * p.rows.source, p.bytes);
        for (int64_t done = p.bytes; done < total; done *= 2)
            memcpy(to + done, to, done < total - done ? done : total - done);
    }
}

static void copy(const Plane *plane) {
    Plane p = *plane;
    const int is_odd_run = p.bytes < 64 && (p.bytes > 16 || p.bytes & (p.bytes - 1));
    if (is_odd_run && p.columns.source == 0 && p.columns.target == p.bytes && p.columns.size >= 64)
        return repeat_runs(p);
    if (p.columns.size < 8 && p.rows.size > p.columns.size)
        p.rows = plane->columns, p.columns = plane->rows;
    if (p.bytes == 16) return copy_sized(p, 16);
    RETURN_BY_SIZE(p.bytes, copy_sized, p)
}

// Planar to interleaved channels, and back.

#if defined(__clang__)
#define INDEPENDENT
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

INLINE void interleave(Plane p, int channels, int bytes) {
    char *restrict to = p.target;
    const char *restrict from = p.source;
    for (int64_t i = 0; i < p.rows.size; i++)
        UNROLLED_FOR (int c = 0; c < channels; c++)
            memcpy(to + (i * channels + c) * bytes, from + c * p.columns.source + i * bytes, bytes);
}

INLINE void separate(Plane p, int channels, int bytes) {
    INDEPENDENT for (int64_t i = 0; i < p.columns.size; i++)
        UNROLLED_FOR (int c = 0; c < channels; c++) memcpy(
            p.target + c * p.rows.target + i * bytes, p.source + (i * channels + c) * bytes, bytes);
}

INLINE int transposed_channels(Plane p, int channels, int bytes) {
    if (p.columns.size == channels && p.rows.target == channels * bytes)
        return interleave(p, channels, bytes), 1;
    if (p.rows.size == channels && p.columns.source == channels * bytes)
        return separate(p, channels, bytes), 1;
    return 0;
}

// Square blocks. One at the edge overlaps its neighbour.

INLINE void block_of_words(char *to, int64_t to_step, const char *from, int64_t from_step, int rows,
                           int columns) {
    vf v[LANES];
    UNROLLED_FOR (int i = 0; i < LANES; i++)
        v[i] = i < columns ? vf_load_upto((const float *)(from + i * from_step), rows) : vf_zero();
    vf_transpose(v);
    UNROLLED_FOR (int i = 0; i < LANES; i++)
        if (i < rows) vf_store_upto((float *)(to + i * to_step), v[i], columns);
}

typedef uint8_t Bytes __attribute__((vector_size(16)));

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Bytes){__VA_ARGS__})
#endif

// Alternates the elements of `a` and `b` that lie in the eight bytes from `first`.
#define ZIP_1(i, size, first) ((i) / size % 2 * 16 + first + (i) / size / 2 * size + (i) % size)
#define ZIP_4(i, ...)                                                            \
    ZIP_1(i, __VA_ARGS__), ZIP_1(i + 1, __VA_ARGS__), ZIP_1(i + 2, __VA_ARGS__), \
        ZIP_1(i + 3, __VA_ARGS__)
#define ZIP_16(...) \
    ZIP_4(0, __VA_ARGS__), ZIP_4(4, __VA_ARGS__), ZIP_4(8, __VA_ARGS__), ZIP_4(12, __VA_ARGS__)
#define ZIP(a, b, size, first)                     \
    (size == 1   ? SHUFFLE(a, b, ZIP_16(1, first)) \
     : size == 2 ? SHUFFLE(a, b, ZIP_16(2, first)) \
                 : SHUFFLE(a, b, ZIP_16(8, first)))

INLINE void block_by_zipping(char *to, int64_t to_step, const char *from, int64_t from_step,
                             int bytes) {
    const int side = 16 / bytes;
    Bytes v[16], zipped[16];
    UNROLLED_FOR (int i = 0; i < side; i++) memcpy(&v[i], from + i * from_step, 16);
    UNROLLED_FOR (int round = 0; round < __builtin_ctz(side); round++) {
        UNROLLED_FOR (int i = 0; i < side / 2; i++) {
            zipped[2 * i] = ZIP(v[i], v[i + side / 2], bytes, 0);
            zipped[2 * i + 1] = ZIP(v[i], v[i + side / 2], bytes, 8);
        }
        UNROLLED_FOR (int i = 0; i < side; i++) v[i] = zipped[i];
    }
    UNROLLED_FOR (int i = 0; i < side; i++) memcpy(to + i * to_step, &v[i], 16);
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE void transpose_blocks(Plane p, int side, int rows, int columns, int bytes) {
    for (int64_t r = 0; r < p.rows.size; r += side)
        for (int64_t c = 0; c < p.columns.size; c += side) {
            int64_t row = least(r, p.rows.size - rows), column = least(c, p.columns.size - columns);
            char *to = p.target + row * p.rows.target + column * bytes;
            const char *from = p.source + column * p.columns.source + row * bytes;
            if (bytes == 4)
                block_of_words(to, p.rows.target, from, p.columns.source, rows, columns);
            else block_by_zipping(to, p.rows.target, from, p.columns.source, bytes);
        }
}

INLINE void transpose_sized(const Plane *plane, int bytes) {
    const Plane p = *plane;
    const int side = bytes == 4 ? LANES : 16 / bytes;
    const int rows = least(p.rows.size, side), columns = least(p.columns.size, side);
    if (transposed_channels(p, 2, bytes) || transposed_channels(p, 3, bytes) ||
        transposed_channels(p, 4, bytes))
        return;
    if (rows == side && columns == side) transpose_blocks(p, side, side, side, bytes);
    else if (bytes == 4 && rows * columns >= 4 * LANES) transpose_blocks(p, side, rows, columns, 4);
    else copy(plane);
}

static void transpose(const Plane *plane) {
    switch (plane->bytes) {
        case 1:
            return transpose_sized(plane, 1);
        case 2:
            return transpose_sized(plane, 2);
        case 4:
            return transpose_sized(plane, 4);
        default:
            return transpose_sized(plane, 8);
    }
}

const CopyOps TARGETED(copy) = {copy, transpose};
