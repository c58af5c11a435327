#include "typed_lines.h"

#include "vec/plain_loops.h"
#include "vec/doubles.h"

// A fold takes each value v into a total t, which begins as `start`. `flip` is a set of bits that
// integers are compared without: one loop then finds maxima and minima, with and without signs.
#define DEFINE_COLUMNS(name, T, start, term, combine, finish)                                     \
    static void name##_columns(const void *data, int64_t length, int64_t stride, int64_t width,   \
                               void *totals, uint64_t flip) {                                     \
        const T *restrict x = data;                                                               \
        T *restrict y = totals;                                                                   \
        for (int64_t c = 0; c < width; c++) y[c] = finish((T)start);                              \
        for (; length > 1; length -= 2, x += 2 * stride)                                          \
            for (int64_t c = 0; c < width; c++) {                                                 \
                const T pair = combine(term(x[c]), term(x[stride + c]));                          \
                y[c] = finish(combine(finish(y[c]), pair));                                       \
            }                                                                                     \
        if (length)                                                                               \
            for (int64_t c = 0; c < width; c++) y[c] = finish(combine(finish(y[c]), term(x[c]))); \
    }

// The compiler may fold integers in any order.
#define DEFINE_INTEGER_FOLD(name, T, start, term, combine, finish)                        \
    DEFINE_COLUMNS(name, T, start, term, combine, finish)                                 \
    static void name##_rows(const void *data, int64_t rows, int64_t length, void *totals, \
                            uint64_t flip) {                                              \
        const T *x = data;                                                                \
        for (int64_t r = 0; r < rows; r++, x += length) {                                 \
            T total = start;                                                              \
            for (int64_t i = 0; i < length; i++) total = combine(total, term(x[i]));      \
            ((T *)totals)[r] = finish(total);                                             \
        }                                                                                 \
    }

#define SAME(v) (v)
#define FLIPPED(v) ((__typeof__(v))((v) ^ flip))
#define MAGNITUDE(v) ((int64_t)(v) < 0 ? -(v) : (v))
#define SQUARE(v) ((v) * (v))
#define PLUS(t, v) ((t) + (v))
#define TIMES(t, v) ((t) * (v))
#define LARGER(t, v) ((v) > (t) ? (v) : (t))

DEFINE_INTEGER_FOLD(extreme_8, uint8_t, 0, FLIPPED, LARGER, FLIPPED)
DEFINE_INTEGER_FOLD(extreme_16, uint16_t, 0, FLIPPED, LARGER, FLIPPED)
DEFINE_INTEGER_FOLD(extreme_32, uint32_t, 0, FLIPPED, LARGER, FLIPPED)
DEFINE_INTEGER_FOLD(extreme_64, uint64_t, 0, FLIPPED, LARGER, FLIPPED)
DEFINE_INTEGER_FOLD(whole_sum, uint64_t, 0, SAME, PLUS, SAME)
DEFINE_INTEGER_FOLD(whole_sum_abs, uint64_t, 0, MAGNITUDE, PLUS, SAME)
DEFINE_INTEGER_FOLD(whole_sum_square, uint64_t, 0, SQUARE, PLUS, SAME)
DEFINE_INTEGER_FOLD(whole_product, uint64_t, 1, SAME, TIMES, SAME)

// Floats are folded in vectors. These helpers take `fold` as a constant, and to them LOG_SUM_EXP
// means the sum of exp(x - shift).

INLINE vd neutral(Fold fold) {
    return vd_set(fold == PRODUCT   ? 1
                  : fold == MAXIMUM ? -INFINITY
                  : fold == MINIMUM ? INFINITY
                                    : 0);
}

INLINE vd term(Fold fold, vd x, vd shift) {
    if (fold == LOG_SUM_EXP) return vd_exp(x - shift);
    return fold == SUM_ABS ? vd_abs(x) : fold == SUM_SQUARE ? x * x : x;
}

INLINE vd combine(Fold fold, vd a, vd b) {
    if (fold == MAXIMUM) return vd_max(a, b);
    if (fold == MINIMUM) return vd_min(a, b);
    return fold == PRODUCT ? a * b : a + b;
}

INLINE vd fold_row(Fold fold, const double *x, int64_t length, vd shift) {
    static const double lane[8] = {0, 1, 2, 3, 4, 5, 6, 7};
    vd total = neutral(fold);
    int64_t i = 0;
    if (fold != LOG_SUM_EXP && length >= 4 * DOUBLE_LANES) {
        vd part[4] = {total, total, total, total};
        for (; i + 4 * DOUBLE_LANES <= length; i += 4 * DOUBLE_LANES)
            UNROLLED_FOR (int k = 0; k < 4; k++)
                part[k] =
                    combine(fold, part[k], term(fold, vd_load(x + i + k * DOUBLE_LANES), shift));
        total = combine(fold, combine(fold, part[0], part[1]), combine(fold, part[2], part[3]));
    }
    for (; i + DOUBLE_LANES <= length; i += DOUBLE_LANES)
        total = combine(fold, total, term(fold, vd_load(x + i), shift));
    if (i == length) return total;
    const vd tail = term(fold, vd_load_upto(x + i, length - i), shift);
    return combine(fold, total,
                   vd_select(vd_load(lane) < (double)(length - i), tail, neutral(fold)));
}

// The shifts of LOG_SUM_EXP are read from y.
INLINE void fold_rows(Fold fold, const double *x, int64_t rows, int64_t length, double *y) {
    for (int64_t r = 0; r < rows; r += DOUBLE_LANES) {
        vd totals[DOUBLE_LANES] = {0};
        for (int k = 0; k < DOUBLE_LANES && r + k < rows; k++, x += length)
            totals[k] = fold_row(fold, x, length, vd_set(fold == LOG_SUM_EXP ? y[r + k] : 0));
        // Each round halves the vectors, and the lanes that belong to a row.
        UNROLLED_FOR (int count = DOUBLE_LANES / 2; count > 0; count /= 2)
            UNROLLED_FOR (int k = 0; k < count; k++)
                totals[k] = combine(fold, vd_even_lanes(totals[2 * k], totals[2 * k + 1]),
                                    vd_odd_lanes(totals[2 * k], totals[2 * k + 1]));
        if (fold == LOG_SUM_EXP) totals[0] = vd_load_upto(y + r, rows - r) + vd_log(totals[0]);
        vd_store_upto(y + r, totals[0], rows - r);
    }
}

INLINE void fold_columns(Fold fold, const double *x, int64_t length, int64_t stride, int64_t width,
                         double *y) {
    enum { BAND = 8 };  // rows that are folded in a register
    vd totals[MAX_FOLD_WIDTH / DOUBLE_LANES];
    for (int64_t c = 0; c < width; c += DOUBLE_LANES) totals[c / DOUBLE_LANES] = neutral(fold);
    for (int64_t row = 0; row < length; row += BAND)
        for (int64_t c = 0; c < width; c += DOUBLE_LANES) {
            const vd shift = fold == LOG_SUM_EXP ? vd_load_upto(y + c, width - c) : (vd){0};
            vd total = neutral(fold);
            for (int64_t r = row; r < row + BAND && r < length; r++)
                total = combine(fold, total,
                                term(fold, vd_load_upto(x + r * stride + c, width - c), shift));
            totals[c / DOUBLE_LANES] = combine(fold, totals[c / DOUBLE_LANES], total);
        }
    for (int64_t c = 0; c < width; c += DOUBLE_LANES) {
        vd total = totals[c / DOUBLE_LANES];
        if (fold == LOG_SUM_EXP) total = vd_load_upto(y + c, width - c) + vd_log(total);
        vd_store_upto(y + c, total, width - c);
    }
}

#define DEFINE_REAL_FOLD(name, FOLD)                                                               \
    static void name##_rows(const void *x, int64_t rows, int64_t length, void *y, uint64_t flip) { \
        fold_rows(FOLD, x, rows, length, y);                                                       \
    }                                                                                              \
    static void name##_columns(const void *x, int64_t length, int64_t stride, int64_t width,       \
                               void *y, uint64_t flip) {                                           \
        fold_columns(FOLD, x, length, stride, width, y);                                           \
    }
DEFINE_REAL_FOLD(sum, SUM)
DEFINE_REAL_FOLD(sum_abs, SUM_ABS)
DEFINE_REAL_FOLD(sum_square, SUM_SQUARE)
DEFINE_REAL_FOLD(product, PRODUCT)
DEFINE_REAL_FOLD(maximum, MAXIMUM)
DEFINE_REAL_FOLD(minimum, MINIMUM)
DEFINE_REAL_FOLD(log_sum_exp, LOG_SUM_EXP)

typedef struct {
    void (*rows)(const void *, int64_t, int64_t, void *, uint64_t);
    void (*columns)(const void *, int64_t, int64_t, int64_t, void *, uint64_t);
    uint64_t flip;
} Folder;

#define FOLDER(name, flip) {name##_rows, name##_columns, flip}

static Folder folder_for(Fold fold, int dtype) {
    static const Folder reals[] = {
        [SUM] = FOLDER(sum, 0),
        [SUM_ABS] = FOLDER(sum_abs, 0),
        [SUM_SQUARE] = FOLDER(sum_square, 0),
        [PRODUCT] = FOLDER(product, 0),
        [MAXIMUM] = FOLDER(maximum, 0),
        [MINIMUM] = FOLDER(minimum, 0),
        [LOG_SUM_EXP] = FOLDER(log_sum_exp, 0),
    };
    static const Folder wholes[] = {
        [SUM] = FOLDER(whole_sum, 0),
        [SUM_ABS] = FOLDER(whole_sum_abs, 0),
        [SUM_SQUARE] = FOLDER(whole_sum_square, 0),
        [PRODUCT] = FOLDER(whole_product, 0),
    };
    static const Folder maxima[NUMERIC_TYPES] = {
        [TYPE_UINT8] = FOLDER(extreme_8, 0),   [TYPE_INT8] = FOLDER(extreme_8, 1ull << 7),
        [TYPE_UINT16] = FOLDER(extreme_16, 0), [TYPE_INT16] = FOLDER(extreme_16, 1ull << 15),
        [TYPE_UINT32] = FOLDER(extreme_32, 0), [TYPE_INT32] = FOLDER(extreme_32, 1ull << 31),
        [TYPE_UINT64] = FOLDER(extreme_64, 0), [TYPE_INT64] = FOLDER(extreme_64, 1ull << 63),
    };
    if (dtype == TYPE_FLOAT64) return reals[fold];
    if (fold != MAXIMUM && fold != MINIMUM)
        return wholes[fold == SUM_ABS && dtype == TYPE_UINT64 ? SUM : fold];
    Folder folder = maxima[dtype];
    if (fold == MINIMUM) folder.flip = ~folder.flip;
    return folder;
}

// The maxima are the shifts, but for those that are not finite.
static void keep_finite(double *y, int64_t count) {
    for (int64_t i = 0; i < count; i++) y[i] = y[i] - y[i] == 0 ? y[i] : 0;
}

static void rows(Fold fold, int dtype, const void *x, int64_t count, int64_t length, void *y) {
    const Folder folder = folder_for(fold, dtype);
    if (fold == LOG_SUM_EXP) maximum_rows(x, count, length, y, 0), keep_finite(y, count);
    folder.rows(x, count, length, y, folder.flip);
}

static void columns(Fold fold, int dtype, const void *x, int64_t length, int64_t stride,
                    int64_t width, void *y) {
    const Folder folder = folder_for(fold, dtype);
    if (fold == LOG_SUM_EXP) maximum_columns(x, length, stride, width, y, 0), keep_finite(y, width);
    folder.columns(x, length, stride, width, y, folder.flip);
}

typedef enum { SUBTRACT, SUBTRACT_AND_GROW, MULTIPLY } Adjustment;

// Each row has one term, or else each column has.
static void adjust(Adjustment how, const double *x, double *y, int64_t rows, int64_t stride,
                   int64_t width, const double *terms, int by_row) {
    for (int64_t r = 0; r < rows; r++, x += stride, y += stride)
        for (int64_t c = 0; c < width; c += DOUBLE_LANES) {
            const vd by = by_row ? vd_set(terms[r]) : vd_load_upto(terms + c, width - c);
            vd value = vd_load_upto(x + c, width - c);
            value = how == MULTIPLY ? value * by : value - by;
            vd_store_upto(y + c, how == SUBTRACT_AND_GROW ? vd_exp(value) : value, width - c);
        }
}

static void softmax(const double *x, double *y, int64_t rows, int64_t stride, int64_t width,
                    int by_row, int logarithm) {
    const Folder total = folder_for(logarithm ? LOG_SUM_EXP : SUM, TYPE_FLOAT64);
    const int64_t lines = by_row ? rows : width;
    double terms[MAX_FOLD_WIDTH];
    if (by_row) maximum_rows(x, rows, width, terms, 0);
    else maximum_columns(x, rows, stride, width, terms, 0);
    adjust(logarithm ? SUBTRACT : SUBTRACT_AND_GROW, x, y, rows, stride, width, terms, by_row);
    memset(terms, 0, lines * sizeof *terms);
    if (by_row) total.rows(y, rows, width, terms, 0);
    else total.columns(y, rows, stride, width, terms, 0);
    if (!logarithm)
        for (int64_t i = 0; i < lines; i++) terms[i] = 1 / terms[i];
    adjust(logarithm ? SUBTRACT : MULTIPLY, y, y, rows, stride, width, terms, by_row);
}

#define TOP_BIT (1ull << 63)

INLINE uint64_t key_of_real(double value, uint64_t flip, uint64_t nan_key) {
    union {
        double real;
        int64_t bits;
    } word = {value + 0.0};  // -0 equals 0
    const uint64_t ascending = word.bits ^ ((uint64_t)(word.bits >> 63) | TOP_BIT);
    return value == value ? ascending ^ flip : nan_key;
}

static void make_keys(const KeyOrder *order, const void *x, int64_t count, uint64_t *keys) {
    const uint64_t nan_key = order->nan_wins ? 0 : UINT64_MAX;
    const uint64_t flip =
        (order->largest ? UINT64_MAX : 0) ^ (order->dtype == TYPE_INT64 ? TOP_BIT : 0);
#define EACH_KEY(key) INDEPENDENT for (int64_t i = 0; i < count; i++) keys[i] = key
    if (order->dtype == TYPE_FLOAT32) {
        EACH_KEY(key_of_real(((const float *)x)[i], flip, nan_key));
    } else if (order->dtype == TYPE_FLOAT64) {
        EACH_KEY(key_of_real(((const double *)x)[i], flip, nan_key));
    } else {
        EACH_KEY(((const uint64_t *)x)[i] ^ flip);
    }
}

static uint64_t below(const uint64_t *keys, int64_t count, uint64_t bar) {
    uint64_t mask = 0;
#if LANES == 16
    for (int i = 0; i < count; i += 8) {
        const __mmask8 given = count - i < 8 ? (1u << (count - i)) - 1 : 0xFF;
        const __m512i some = _mm512_maskz_loadu_epi64(given, keys + i);
        mask |= (uint64_t)_mm512_mask_cmplt_epu64_mask(given, some, _mm512_set1_epi64(bar)) << i;
    }
#else
    for (uint64_t i = 0; i < (uint64_t)count; i++) mask |= (uint64_t)(keys[i] < bar) << i;
#endif
    return mask;
}

static void least_in_rows(const uint64_t *keys, int64_t rows, int64_t length, int last,
                          int64_t *positions) {
    const uint64_t flip = last ? 0 : UINT64_MAX;  // makes the wanted position the largest
    for (int64_t r = 0; r < rows; r++, keys += length) {
        uint64_t least = UINT64_MAX, place = 0;
        for (int64_t i = 0; i < length; i++) least = keys[i] < least ? keys[i] : least;
        for (int64_t i = 0; i < length; i++) {
            const uint64_t candidate = (i ^ flip) & -(uint64_t)(keys[i] == least);
            place = LARGER(place, candidate);
        }
        positions[r] = place ^ flip;
    }
}

static void least_in_columns(const uint64_t *restrict keys, int64_t first_row, int64_t rows,
                             int64_t width, int last, uint64_t *restrict least,
                             int64_t *restrict positions) {
    const uint64_t takes_ties = last != 0;
    if (first_row == 0)
        for (int64_t c = 0; c < width; c++) least[c] = UINT64_MAX, positions[c] = 0;
    for (int64_t row = first_row; row < first_row + rows; row++, keys += width)
        for (int64_t c = 0; c < width; c++) {
            const uint64_t key = keys[c], before = least[c];
            const int64_t wins = -(int64_t)((key < before) | ((key == before) & takes_ties));
            positions[c] ^= (positions[c] ^ row) & wins;
            least[c] = key < before ? key : before;
        }
}

const TypedLineOps TARGETED(typed_lines) = {
    rows, columns, softmax, make_keys, least_in_rows, least_in_columns, below,
};
