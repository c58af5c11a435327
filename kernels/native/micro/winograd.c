#include "winograd.h"

#include "vec/vec.h"

// Everything about the points is a constant once these are unrolled.
#define PAIR(n, i) WINOGRAD_PAIRS[(n) / 2 - 2][i]

// Coefficient k of the product over the pairs, except `skipped`, of (y - pair squared).
INLINE float coefficient(int n, int skipped, int k) {
    double terms[MAX_PAIRS + 1] = {1};
    UNROLLED_FOR (int i = 0; i < n / 2 - 1; i++) {
        if (i == skipped) continue;
        UNROLLED_FOR (int j = MAX_PAIRS; j >= 0; j--)
            terms[j] = (j ? terms[j - 1] : 0) - terms[j] * PAIR(n, i) * PAIR(n, i);
    }
    return (float)terms[k];
}

// The sum of coefficient k times d[2 k]; the last coefficient is always 1.
INLINE vf alternate_sum(const vf *d, int n, int skipped) {
    int degree = n / 2 - 1 - (skipped >= 0);
    vf sum = d[2 * degree];
    UNROLLED_FOR (int k = 0; k < degree; k++)
        sum = vf_fma(vf_set(coefficient(n, skipped, k)), d[2 * k], sum);
    return sum;
}

INLINE void spread(const vf *d, vf *v, int n) {
    v[0] = alternate_sum(d, n, -1);
    v[n - 1] = alternate_sum(d + 1, n, -1);
    UNROLLED_FOR (int i = 0; i < n / 2 - 1; i++) {
        vf odd = alternate_sum(d + 1, n, i), even = alternate_sum(d + 2, n, i);
        v[2 * i + 1] = vf_fma(vf_set(PAIR(n, i)), odd, even);
        v[2 * i + 2] = vf_fma(vf_set(-PAIR(n, i)), odd, even);
    }
}

INLINE void gather(const vf *m, vf *y, int n, int outputs) {
    UNROLLED_FOR (int i = 0; i < n / 2 - 1; i++) {
        vf sum = m[2 * i + 1] + m[2 * i + 2], difference = m[2 * i + 1] - m[2 * i + 2];
        double power = 1;
        y[0] = (i ? y[0] : m[0]) + sum;
        UNROLLED_FOR (int k = 1; k < outputs; k++) {
            vf term = k % 2 ? difference : sum, factor = vf_set((float)(power *= PAIR(n, i)));
            y[k] = i                  ? vf_fma(factor, term, y[k])
                   : k == outputs - 1 ? vf_fma(factor, term, m[n - 1])
                                      : factor * term;
        }
    }
}

INLINE int is_inside(Patch patch, int y, int x) {
    return y >= patch.top && y < patch.bottom && x >= patch.left && x < patch.right;
}

INLINE int is_whole(Patch patch, int height, int width) {
    return !patch.top && !patch.left && patch.bottom == height && patch.right == width;
}

INLINE vf leaky(vf x, float slope) { return vf_at_least(x, x * vf_set(slope)); }

typedef struct {
    vf peak;     // the largest magnitudes, if all are finite
    vf corners;  // the sum of the corner points, which between them depend on every pixel
} Extent;

// `plain` promises a whole patch and a whole vector.
INLINE void input_vector(const Transform *t, Patch patch, int64_t channel, float *to,
                         Extent *extent, int n, int height, int plain) {
    vf d[MAX_POINTS], rows[MAX_POINTS][MAX_POINTS];
    const int64_t point_step = t->point_step, step_x = t->step_x, left = t->channels - channel;
    UNROLLED_FOR (int y = 0; y < height; y++) {
        int64_t at = patch.origin + channel + y * t->step_y;
        UNROLLED_FOR (int x = 0; x < n; x++, at += step_x) {
            if (plain) d[x] = vf_load(t->pixels + at);
            else d[x] = is_inside(patch, y, x) ? vf_load_upto(t->pixels + at, left) : vf_zero();
        }
        if (t->slope != 1)
            UNROLLED_FOR (int x = 0; x < n; x++) d[x] = leaky(d[x], t->slope);
        vf peak = vf_abs(d[0]);
        UNROLLED_FOR (int x = 1; x < n; x++) peak = vf_at_least(peak, vf_abs(d[x]));
        extent->peak = vf_at_least(extent->peak, peak);
        spread(d, rows[y], n);
    }
    // Points are stored column by column.
    UNROLLED_FOR (int x = 0; x < n; x++) {
        vf v[MAX_POINTS] = {rows[0][x]};
        if (height > 1) {
            UNROLLED_FOR (int y = 0; y < n; y++) d[y] = rows[y][x];
            spread(d, v, n);
        }
        UNROLLED_FOR (int y = 0; y < height; y++, to += point_step) vf_store(to, v[y]);
        if (x == 0 || x == n - 1) extent->corners += height > 1 ? v[0] + v[n - 1] : v[0];
    }
}

INLINE int reaches(const Transform *t, Patch patch, int y, int x, vf level) {
    if (!is_inside(patch, y, x)) return 0;
    const float *pixel = t->pixels + (patch.origin + y * t->step_y + x * t->step_x);
    for (int64_t c = 0; c < t->channels; c += LANES) {
        vf value = leaky(vf_load_upto(pixel + c, t->channels - c), t->slope);
        if (vmask_any(vf_less(level, vf_abs(value)))) return 1;
    }
    return 0;
}

static int every_window_reaches(const Transform *t, Patch patch, Patch outputs, float level) {
    const int n = t->points, taps = n - t->outputs + 1;
    uint64_t pixels = 0, window = 0;  // bit y * n + x
    for (int y = patch.top; y < patch.bottom; y++)
        for (int x = patch.left; x < patch.right; x++)
            pixels |= (uint64_t)reaches(t, patch, y, x, vf_set(level)) << (y * n + x);
    for (int y = 0; y < (t->is_square ? taps : 1); y++) window |= ((1ull << taps) - 1) << y * n;
    for (int y = 0; y < outputs.bottom; y++)
        for (int x = 0; x < outputs.right; x++)
            if (!(pixels & window << (y * n + x))) return 0;
    return 1;
}

INLINE int is_even_tile(const Transform *t, Patch patch, Patch outputs, Extent extent, int height) {
    // Zero times a corner is NaN unless it is finite. Beyond 2^96, sums could overflow.
    const vf peaks = vf_fma(extent.corners, vf_zero(), extent.peak);
    const float level =
        vf_largest(vf_select(vf_equal(peaks, peaks), peaks, vf_set(INFINITY))) / MAX_CONTRAST;
    if (level > 0x1p96f / MAX_CONTRAST) return 0;
    // Along an axis, every window holds pixel `first` or pixel `last`. Mostly these settle it.
    const int taps = t->points - t->outputs + 1;
    const int last_x = outputs.right - 1, first_x = last_x < taps ? last_x : taps - 1;
    const int last_y = outputs.bottom - 1, first_y = last_y < taps ? last_y : taps - 1;
    const vf levels = vf_set(level);
    if (reaches(t, patch, first_y, first_x, levels) && reaches(t, patch, last_y, last_x, levels) &&
        (height == 1 || (reaches(t, patch, first_y, last_x, levels) &&
                         reaches(t, patch, last_y, first_x, levels))))
        return 1;
    return level == 0 || every_window_reaches(t, patch, outputs, level);
}

INLINE int64_t input_tiles(const Transform *transform, const Patch *outputs, char *is_even, int n,
                           int height) {
    const Transform copy = *transform, *t = &copy;  // so that stores cannot alias it
    int64_t count = 0;
    for (int64_t tile = 0; tile < t->count; tile++) {
        Patch patch = t->patches[tile];
        Extent extent = {0};
        float *to = t->transformed + count * t->tile_step;
        int64_t c = 0;
        if (is_whole(patch, height, n))
            for (; c + LANES <= t->channels; c += LANES)
                input_vector(t, patch, c, to + c, &extent, n, height, 1);
        for (; c < t->channels; c += LANES)
            input_vector(t, patch, c, to + c, &extent, n, height, 0);
        is_even[tile] = 0;
        if (is_even_tile(transform, patch, outputs[tile], extent, height))
            is_even[tile] = 1, count++;
    }
    return count;
}

INLINE void output_vector(const Transform *t, Patch patch, int64_t channel, const float *from,
                          int n, int outputs, int is_square, int plain) {
    vf m[MAX_POINTS], columns[MAX_POINTS][MAX_POINTS], y[MAX_POINTS];
    const int64_t point_step = t->point_step, step_x = t->step_x;
    const int64_t left = plain ? LANES : t->channels - channel;
    const int points_down = is_square ? n : 1, outputs_down = is_square ? outputs : 1;
    UNROLLED_FOR (int x = 0; x < n; x++) {
        UNROLLED_FOR (int i = 0; i < points_down; i++, from += point_step) m[i] = vf_load(from);
        if (is_square) gather(m, columns[x], n, outputs);
        else columns[x][0] = m[0];
    }
    vf bias = t->bias ? vf_load_upto(t->bias + channel, left) : vf_zero();
    vf low = vf_set(t->low), high = vf_set(t->high);
    UNROLLED_FOR (int row = 0; row < outputs_down; row++) {
        UNROLLED_FOR (int x = 0; x < n; x++) m[x] = columns[x][row];
        gather(m, y, n, outputs);
        int64_t at = patch.origin + channel + row * t->step_y;
        UNROLLED_FOR (int x = 0; x < outputs; x++, at += step_x) {
            if (!plain && !is_inside(patch, row, x)) continue;
            vf value = y[x] + bias;
            if (t->residual) value += vf_load_upto(t->residual + at, left);
            vf_store_upto(t->pixels + at, vf_clamp(value, low, high), left);
        }
    }
}

INLINE void output_tiles(const Transform *transform, int n, int outputs, int is_square) {
    const Transform copy = *transform, *t = &copy;
    for (int64_t tile = 0; tile < t->count; tile++) {
        Patch patch = t->patches[tile];
        const float *from = t->transformed + tile * t->tile_step;
        int64_t c = 0;
        if (is_whole(patch, is_square ? outputs : 1, outputs))
            for (; c + LANES <= t->channels; c += LANES)
                output_vector(t, patch, c, from + c, n, outputs, is_square, 1);
        for (; c < t->channels; c += LANES)
            output_vector(t, patch, c, from + c, n, outputs, is_square, 0);
    }
}

static int64_t input(const Transform *t, const Patch *outputs, char *is_even) {
    switch (t->points) {
        case 4:
            return input_tiles(t, outputs, is_even, 4, 4);
        case 6:
            return input_tiles(t, outputs, is_even, 6, 6);
        case 8:
            return input_tiles(t, outputs, is_even, 8, 1);
        default:
            return input_tiles(t, outputs, is_even, 10, 1);
    }
}

// One case for each of the forms that winograd.pyx lists.
static void output(const Transform *t) {
    if (t->is_square && t->points == 4) output_tiles(t, 4, 2, 1);
    else if (t->is_square && t->outputs == 4) output_tiles(t, 6, 4, 1);
    else if (t->is_square) output_tiles(t, 6, 2, 1);
    else if (t->points == 8 && t->outputs == 6) output_tiles(t, 8, 6, 0);
    else if (t->points == 8) output_tiles(t, 8, 4, 0);
    else if (t->outputs == 6) output_tiles(t, 10, 6, 0);
    else output_tiles(t, 10, 4, 0);
}

static void combine(float *to, const float *from, const float *factors, int taps, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        vf sum = vf_zero();
        for (int tap = 0; tap < taps; tap++)
            sum = vf_fma(vf_set(factors[tap]), vf_load(from + tap * count + i), sum);
        vf_store(to + i, sum);
    }
}

const WinogradOps TARGETED(winograd) = {input, output, combine};
