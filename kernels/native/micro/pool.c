#include "pool.h"

#include "vec/doubles.h"
#include "vec/permute.h"

typedef enum { LARGEST, MEAN, L1, L2 } Summary;

// One float32 sum over a whole image would lose three digits, so runs of taps add up in float64.
enum { MAX_SUMMED_TAPS = 128 };

INLINE int is_large(const PoolRun *run) { return run->row_count * run->taps > MAX_SUMMED_TAPS; }

INLINE vf with_tap(Summary summary, vf total, vf value) {
    if (summary == LARGEST) return vf_max(total, value);
    if (summary == L2) return vf_fma(value, value, total);
    return total + (summary == L1 ? vf_abs(value) : value);
}

INLINE vf finished(Summary summary, vf total, float scale) {
    return summary == MEAN ? total * scale : summary == L2 ? vf_sqrt(total) : total;
}

// `vectors` vectors of channels of one pixel; `left` channels remain.
INLINE void summarise_into(vf *total, Summary summary, int vectors, const PoolRun *run,
                           const float *x, int64_t left) {
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        total[v] = vf_set(summary == LARGEST ? -INFINITY : 0);
    for (int64_t row = 0; row < run->row_count; row++) {
        const float *tap = x + run->rows[row];
        for (int64_t k = 0; k < run->taps; k++, tap += run->tap_step)
            UNROLLED_FOR (int v = 0; v < vectors; v++)
                total[v] = with_tap(summary, total[v], vf_load_upto(tap + v * LANES, left));
    }
    UNROLLED_FOR (int v = 0; v < vectors; v++) total[v] = finished(summary, total[v], run->scale);
}

INLINE void summarise_large(Summary summary, int vectors, const PoolRun *run, const float *x,
                            float *y, int64_t left) {
    typedef double Sums __attribute__((vector_size(LANES * sizeof(double))));
    Sums total[4] = {0};
    for (int64_t row = 0; row < run->row_count; row++)
        for (int64_t k = 0; k < run->taps;) {
            const int64_t end = run->taps - k < MAX_SUMMED_TAPS ? run->taps : k + MAX_SUMMED_TAPS;
            vf part[4] = {0};
            for (; k < end; k++) {
                const float *tap = x + run->rows[row] + k * run->tap_step;
                UNROLLED_FOR (int v = 0; v < vectors; v++)
                    part[v] = with_tap(summary, part[v], vf_load_upto(tap + v * LANES, left));
            }
            UNROLLED_FOR (int v = 0; v < vectors; v++)
                total[v] += __builtin_convertvector(part[v], Sums);
        }
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        const vf sum = __builtin_convertvector(total[v], vf);
        vf_store_upto(y + v * LANES, finished(summary, sum, run->scale), left);
    }
}

INLINE void summarise(Summary summary, int vectors, const PoolRun *run, const float *x, float *y,
                      int64_t left) {
    if (summary != LARGEST && is_large(run))
        return summarise_large(summary, vectors, run, x, y, left);
    vf total[4];
    summarise_into(total, summary, vectors, run, x, left);
    UNROLLED_FOR (int v = 0; v < vectors; v++) vf_store_upto(y + v * LANES, total[v], left);
}

// Pools all the pixels in a vector as if the stride were 1, and keeps those that it lands on.
INLINE void pool_narrow(Summary summary, const PoolRun *run) {
    const int channels = run->channels, step = run->pixel_step,
              fitting = (LANES - channels) / step + 1;
    vi kept = {0};
    for (int p = 0; p < fitting; p++)
        for (int c = 0; c < channels; c++) kept[p * channels + c] = p * step + c;
    for (int64_t pixel = 0; pixel < run->pixels; pixel += fitting) {
        const int count = run->pixels - pixel < fitting ? (int)(run->pixels - pixel) : fitting;
        vf total;
        summarise_into(&total, summary, 1, run, (const float *)run->x + pixel * step,
                       (count - 1) * step + channels);
        vf_store_n((float *)run->y + pixel * channels, vf_permute(total, kept), count * channels);
    }
}

INLINE void pool_floats(Summary summary, const PoolRun *shared) {
    const PoolRun run = *shared;  // stores cannot alias a copy
    const int is_narrow = run.pixel_step > run.channels && run.pixel_step + run.channels <= LANES;
    if (run.pixels > 1 && is_narrow && (summary == LARGEST || !is_large(&run)))
        return pool_narrow(summary, &run);
    const float *x = run.x;
    float *y = run.y;
    for (int64_t pixel = 0; pixel < run.pixels; pixel++, x += run.pixel_step, y += run.channels) {
        int64_t c = 0;
        for (; c + 4 * LANES <= run.channels; c += 4 * LANES)
            summarise(summary, 4, &run, x + c, y + c, LANES);
        for (; c + LANES <= run.channels; c += LANES)
            summarise(summary, 1, &run, x + c, y + c, LANES);
        if (c < run.channels) summarise(summary, 1, &run, x + c, y + c, run.channels - c);
    }
}

static void locate_max(const PoolRun *shared, int64_t *indices, int64_t first_pixel,
                       int64_t plane) {
    const PoolRun run = *shared;
    const int64_t tap_pixels = run.tap_step / run.channels, stride = run.pixel_step / run.channels;
    int32_t pixels[MAX_LOCATED_TAPS];  // of each tap, from the first
    int count = 0;
    for (int64_t row = 0; row < run.row_count; row++)
        for (int64_t k = 0; k < run.taps; k++)
            pixels[count++] = (run.rows[row] - run.rows[0]) / run.channels + k * tap_pixels;
    for (int64_t pixel = 0; pixel < run.pixels; pixel++, first_pixel += stride)
        for (int64_t c = 0; c < run.channels; c += LANES) {
            const float *x = (const float *)run.x + run.rows[0] + pixel * run.pixel_step + c;
            const int64_t left = run.channels - c, at = pixel * run.channels + c;
            vf best = vf_load_upto(x, left), place = vf_zero();
            for (int k = 1; k < count; k++) {
                vf value = vf_load_upto(x + pixels[k] * run.channels, left);
                // The first NaN wins, or else the first of the largest.
                vmask stays = vf_less_equal(value, best), is_number = vf_equal(best, best);
                place = vf_select(is_number, vf_select(stays, place, (vf)vi_set(pixels[k])), place);
                best = vf_select(is_number, vf_select(stays, best, value), best);
            }
            vf_store_upto((float *)run.y + at, best, left);
            for (int lane = 0; lane < LANES && lane < left; lane++)
                indices[at + lane] = first_pixel + (c + lane) * plane + ((vi)place)[lane];
        }
}

static void max_double(const PoolRun *shared) {
    const PoolRun run = *shared;
    const double *x = run.x;
    double *y = run.y;
    for (int64_t pixel = 0; pixel < run.pixels; pixel++, x += run.pixel_step, y += run.channels)
        for (int64_t c = 0; c < run.channels; c += DOUBLE_LANES) {
            vd best = vd_set(-INFINITY);
            for (int64_t row = 0; row < run.row_count; row++)
                for (int64_t k = 0; k < run.taps; k++)
                    best = vd_max(best, vd_load_upto(x + run.rows[row] + k * run.tap_step + c,
                                                     run.channels - c));
            vd_store_upto(y + c, best, run.channels - c);
        }
}

static void max_float(const PoolRun *run) { pool_floats(LARGEST, run); }
static void average(const PoolRun *run) { pool_floats(MEAN, run); }
static void l1_norm(const PoolRun *run) { pool_floats(L1, run); }
static void l2_norm(const PoolRun *run) { pool_floats(L2, run); }

// Blocks of `width` channels, the last overlapping its neighbour. `flip` makes int8 order as uint8.
#define DEFINE_MAX_BYTES(name, width)                                                    \
    INLINE void name(const PoolRun run, uint8_t flip) {                                  \
        typedef uint8_t Block __attribute__((vector_size(width)));                       \
        const uint8_t *x = run.x;                                                        \
        uint8_t *y = run.y;                                                              \
        for (int64_t p = 0; p < run.pixels; p++, x += run.pixel_step, y += run.channels) \
            for (int64_t next = 0; next < run.channels; next += width) {                 \
                int64_t c = next + width <= run.channels ? next : run.channels - width;  \
                Block best = {0}, value;                                                 \
                for (int64_t row = 0; row < run.row_count; row++)                        \
                    for (int64_t k = 0; k < run.taps; k++) {                             \
                        memcpy(&value, x + run.rows[row] + k * run.tap_step + c, width); \
                        value ^= flip;                                                   \
                        best ^= (best ^ value) & (Block)(value > best);                  \
                    }                                                                    \
                best ^= flip;                                                            \
                memcpy(y + c, &best, width);                                             \
            }                                                                            \
    }

DEFINE_MAX_BYTES(max_wide_blocks, 4 * LANES)
DEFINE_MAX_BYTES(max_narrow_blocks, 16)
DEFINE_MAX_BYTES(max_single_bytes, 1)

INLINE void max_bytes(const PoolRun *run, uint8_t flip) {
    if (run->channels >= 4 * LANES) max_wide_blocks(*run, flip);
    else if (run->channels >= 16) max_narrow_blocks(*run, flip);
    else max_single_bytes(*run, flip);
}

static void max_uint8(const PoolRun *run) { max_bytes(run, 0); }
static void max_int8(const PoolRun *run) { max_bytes(run, 0x80); }

INLINE vf power(vf base, float exponent) {
    if (exponent == 1) return base;
    vf root = vf_sqrt(base);
    if (exponent == 0.5f) return root;
    if (exponent == 0.75f) return root * vf_sqrt(root);
    for (int lane = 0; lane < LANES; lane++) base[lane] = powf(base[lane], exponent);
    return base;
}

static void lrn(const LrnForm *shared, const float *x, float *y, int64_t pixels, float *squares) {
    const LrnForm form = *shared;
    const int64_t channels = form.channels, step = channels + form.after;
    // Zeros between the pixels' squares let every channel sum the same number of neighbours.
    memset(squares, 0, (form.before + pixels * step + LANES) * sizeof(float));
    for (int64_t p = 0; p < pixels; p++)
        for (int64_t c = 0; c < channels; c += LANES) {
            vf value = vf_load_upto(x + p * channels + c, channels - c);
            vf_store_upto(squares + form.before + p * step + c, value * value, channels - c);
        }
    for (int64_t p = 0; p < pixels; p++, x += channels, y += channels, squares += step)
        for (int64_t c = 0; c < channels; c += LANES) {
            vf sum = vf_load(squares + c);
            for (int64_t k = 1; k <= form.before + form.after; k++) sum += vf_load(squares + c + k);
            vf divisor = power(vf_fma(sum, vf_set(form.scale), vf_set(form.bias)), form.beta);
            vf_store_upto(y + c, vf_load_upto(x + c, channels - c) / divisor, channels - c);
        }
}

const PoolOps TARGETED(pool) = {max_float, max_double, max_uint8,  max_int8, average,
                                l1_norm,   l2_norm,    locate_max, lrn};
