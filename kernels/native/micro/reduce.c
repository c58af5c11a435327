#include "reduce.h"

#include "vec/functions.h"

// The helpers take `fold` as a constant, so that each use compiles to a loop of its own. To them
// LOG_SUM_EXP means the sum of exp(x - shift).

INLINE vf neutral(Fold fold) {
    return vf_set(fold == PRODUCT   ? 1
                  : fold == MAXIMUM ? -INFINITY
                  : fold == MINIMUM ? INFINITY
                                    : 0);
}

INLINE vf term(Fold fold, vf x, vf shift) {
    if (fold == LOG_SUM_EXP) return vf_exp(x - shift);
    return fold == SUM_ABS ? vf_abs(x) : fold == SUM_SQUARE ? x * x : x;
}

INLINE vf combine(Fold fold, vf a, vf b) {
    if (fold == PRODUCT) return a * b;
    return fold == MAXIMUM ? vf_max(a, b) : fold == MINIMUM ? vf_min(a, b) : a + b;
}

INLINE int has_nan(vf x) {
    return vmask_any(vf_equal(vf_select(vf_equal(x, x), vf_set(1), vf_zero()), vf_zero()));
}

INLINE float across_lanes(Fold fold, vf x) {
    if (fold == MAXIMUM) return has_nan(x) ? NAN : vf_largest(x);
    if (fold == MINIMUM) return has_nan(x) ? NAN : vf_smallest(x);
    if (fold != PRODUCT) return vf_sum(x);
    float product = 1;
    for (int lane = 0; lane < LANES; lane++) product *= x[lane];
    return product;
}

INLINE float fold_row(Fold fold, const float *x, int64_t length, vf shift) {
    vf total = neutral(fold);
    int64_t i = 0;
    if (length >= 4 * LANES) {
        vf part[4] = {total, total, total, total};
        for (; i + 4 * LANES <= length; i += 4 * LANES)
            UNROLLED_FOR (int k = 0; k < 4; k++)
                part[k] = combine(fold, part[k], term(fold, vf_load(x + i + k * LANES), shift));
        total = combine(fold, combine(fold, part[0], part[1]), combine(fold, part[2], part[3]));
    }
    for (; i + LANES <= length; i += LANES)
        total = combine(fold, total, term(fold, vf_load(x + i), shift));
    if (i < length) {
        vf tail = term(fold, vf_load_n(x + i, length - i), shift);
        total = combine(fold, total, vf_select(vmask_first(length - i), tail, neutral(fold)));
    }
    return across_lanes(fold, total);
}

// Folds 1 or 8 rows into the running totals of up to LANES columns.
INLINE void fold_patch(Fold fold, int count, const float *x, int64_t stride, int64_t left,
                       const float *shifts, float *totals) {
    vf part[8], shift = fold == LOG_SUM_EXP ? vf_load_upto(shifts, left) : vf_zero();
    UNROLLED_FOR (int k = 0; k < count; k++)
        part[k] = term(fold, vf_load_upto(x + k * stride, left), shift);
    UNROLLED_FOR (int half = count / 2; half > 0; half /= 2)
        UNROLLED_FOR (int k = 0; k < half; k++) part[k] = combine(fold, part[k], part[k + half]);
    vf_store(totals, combine(fold, vf_load(totals), part[0]));
}

INLINE void fold_band(Fold fold, int count, const float *x, int64_t stride, int64_t width,
                      const float *shifts, float *totals) {
    int64_t c = 0;
    for (; c + LANES <= width; c += LANES)
        fold_patch(fold, count, x + c, stride, LANES, shifts + c, totals + c);
    if (c < width) fold_patch(fold, count, x + c, stride, width - c, shifts + c, totals + c);
}

// The shifts of LOG_SUM_EXP are read from y.
INLINE void fold_columns(Fold fold, const float *x, int64_t length, int64_t stride, int64_t width,
                         float *y) {
    _Alignas(64) float totals[MAX_FOLD_WIDTH];
    int64_t row = 0;
    for (int64_t c = 0; c < width; c += LANES) vf_store(totals + c, neutral(fold));
    for (; row + 8 <= length; row += 8)
        fold_band(fold, 8, x + row * stride, stride, width, y, totals);
    for (; row < length; row++) fold_band(fold, 1, x + row * stride, stride, width, y, totals);
    for (int64_t c = 0; c < width; c += LANES) {
        vf total = vf_load(totals + c);
        if (fold == LOG_SUM_EXP) total = vf_load_upto(y + c, width - c) + vf_log(total);
        vf_store_upto(y + c, total, width - c);
    }
}

#define FOR_EACH_PLAIN_FOLD(DO) \
    DO(SUM) DO(SUM_ABS) DO(SUM_SQUARE) DO(PRODUCT) DO(MAXIMUM) DO(MINIMUM)

// Turns up to LANES rows that each fit a vector into columns, so that no step works across lanes.
static void turn_rows(const float *x, int64_t count, int64_t stride, int length, vf *columns) {
    vf block[LANES];
    UNROLLED_FOR (int r = 0; r < LANES; r++)
        block[r] = vf_load_n(x + (r < count ? r : 0) * stride, length);
    vf_transpose(block);
    UNROLLED_FOR (int c = 0; c < LANES; c++) columns[c] = block[c];
}

INLINE void fold_rows(Fold fold, const float *x, int64_t count, int64_t length, float *y) {
    if (length > LANES) {
        for (int64_t r = 0; r < count; r++)
            y[r] = fold_row(fold, x + r * length, length, vf_zero());
        return;
    }
    for (int64_t r = 0; r < count; r += LANES) {
        vf columns[LANES], total = neutral(fold);
        turn_rows(x + r * length, count - r, length, length, columns);
        for (int c = 0; c < length; c++)
            total = combine(fold, total, term(fold, columns[c], total));
        vf_store_upto(y + r, total, count - r);
    }
}

static void rows(Fold fold, const float *x, int64_t count, int64_t length, float *y) {
#define ROWS(FOLD)                            \
    case FOLD:                                \
        fold_rows(FOLD, x, count, length, y); \
        break;
    switch (fold) {
        FOR_EACH_PLAIN_FOLD(ROWS)
        case LOG_SUM_EXP:
            rows(MAXIMUM, x, count, length, y);
            for (int64_t r = 0; r < count; r++, x += length)
                if (isfinite(y[r])) y[r] += logf(fold_row(LOG_SUM_EXP, x, length, vf_set(y[r])));
    }
}

static void columns(Fold fold, const float *x, int64_t length, int64_t stride, int64_t width,
                    float *y) {
#define COLUMNS(FOLD)                                    \
    case FOLD:                                           \
        fold_columns(FOLD, x, length, stride, width, y); \
        break;
    switch (fold) {
        FOR_EACH_PLAIN_FOLD(COLUMNS)
        case LOG_SUM_EXP:
            columns(MAXIMUM, x, length, stride, width, y);
            for (int64_t c = 0; c < width; c++) y[c] = isfinite(y[c]) ? y[c] : 0;
            fold_columns(LOG_SUM_EXP, x, length, stride, width, y);
    }
}

static void divide(float *y, int64_t count, float divisor) {
    for (int64_t i = 0; i < count; i++) y[i] /= divisor;
}

static void take_roots(float *y, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        vf_store_upto(y + i, vf_sqrt(vf_load_upto(y + i, count - i)), count - i);
}

static void take_logarithms(float *y, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        vf_store_upto(y + i, vf_log(vf_load_upto(y + i, count - i)), count - i);
}

static int64_t row_extreme(const float *x, int64_t length, int largest, int last) {
    float best =
        largest ? fold_row(MAXIMUM, x, length, vf_zero()) : fold_row(MINIMUM, x, length, vf_zero());
    int64_t begin = 0, end = length;
    if (best == best && last)
        while (end > LANES && !vmask_any(vf_equal(vf_load(x + end - LANES), vf_set(best))))
            end -= LANES;
    else if (best == best)
        while (end - begin > LANES && !vmask_any(vf_equal(vf_load(x + begin), vf_set(best))))
            begin += LANES;
    if (last) {
        while (end > 1 && x[end - 1] != best && x[end - 1] == x[end - 1]) end--;
        return end - 1;
    }
    while (begin < end - 1 && x[begin] != best && x[begin] == x[begin]) begin++;
    return begin;
}

INLINE void extremes_of_strip(int vectors, const float *x, int32_t length, int64_t stride,
                              int64_t left, int largest, int last, int64_t *y) {
    const vf sign = vf_set(largest ? 1 : -1);
    const int32_t first = last ? length - 1 : 0, step = last ? -1 : 1;
    vf best[4], position[4];  // positions are integers, held as their bits
    UNROLLED_FOR (int k = 0; k < vectors; k++)
        best[k] = vf_set(-INFINITY), position[k] = (vf)vi_set(first);
    for (int32_t i = 0, row = first; i < length; i++, row += step)
        UNROLLED_FOR (int k = 0; k < vectors; k++) {
            vf value = vf_load_upto(x + row * stride + k * LANES, left) * sign;
            vmask stays = vf_less_equal(value, best[k]), is_number = vf_equal(best[k], best[k]);
            position[k] =
                vf_select(is_number, vf_select(stays, position[k], (vf)vi_set(row)), position[k]);
            best[k] = vf_max(best[k], value);
        }
    UNROLLED_FOR (int k = 0; k < vectors; k++)
        for (int lane = 0; lane < LANES && lane < left; lane++)
            y[k * LANES + lane] = ((vi)position[k])[lane];
}

static void column_extremes(const float *x, int32_t length, int64_t stride, int64_t width,
                            int largest, int last, int64_t *y) {
    int64_t c = 0;
    for (; c + 4 * LANES <= width; c += 4 * LANES)
        extremes_of_strip(4, x + c, length, stride, LANES, largest, last, y + c);
    for (; c < width; c += LANES)
        extremes_of_strip(1, x + c, length, stride, width - c, largest, last, y + c);
}

static void row_extremes(const float *x, int64_t count, int64_t length, int largest, int last,
                         int64_t *y) {
    if (length > 2 * LANES) {
        for (int64_t r = 0; r < count; r++)
            y[r] = row_extreme(x + r * length, length, largest, last);
        return;
    }
    for (int64_t r = 0; r < count; r += LANES) {
        vf columns[2 * LANES];
        for (int c = 0; c < length; c += LANES)
            turn_rows(x + r * length + c, count - r, length,
                      length - c < LANES ? length - c : LANES, columns + c);
        column_extremes((float *)columns, length, LANES, count - r < LANES ? count - r : LANES,
                        largest, last, y + r);
    }
}

const ReduceOps TARGETED(reduce) = {
    rows, columns, divide, take_roots, take_logarithms, row_extremes, column_extremes,
};
