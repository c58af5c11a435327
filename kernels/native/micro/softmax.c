#include "softmax.h"

#include "vec/functions.h"

// A NaN need not become the peak: it spreads through the sum.
// The cheaper vf_exp2 would lose subnormal probabilities, whose logarithm a model may take.

// `vectors` vectors side by side, each of `left` lanes.
INLINE void strip(int vectors, int logarithm, const float *x, float *y, int64_t length,
                  int64_t stride, int64_t left) {
#define EACH_VECTOR UNROLLED_FOR (int k = 0; k < vectors; k++)
#define EACH_ROW for (int64_t at = 0; at < length * stride; at += stride)
    vf peak[4], total[4];
    EACH_VECTOR peak[k] = vf_set(-INFINITY), total[k] = vf_zero();
    EACH_ROW EACH_VECTOR peak[k] = vf_at_least(peak[k], vf_load_upto(x + at + k * LANES, left));
    EACH_ROW EACH_VECTOR {
        vf shifted = vf_load_upto(x + at + k * LANES, left) - peak[k], grown = vf_exp(shifted);
        total[k] += grown;
        vf_store_upto(y + at + k * LANES, logarithm ? shifted : grown, left);
    }
    EACH_VECTOR total[k] = logarithm ? vf_log(total[k]) : 1.0f / total[k];
    EACH_ROW EACH_VECTOR {
        vf value = vf_load_upto(y + at + k * LANES, left);
        vf_store_upto(y + at + k * LANES, logarithm ? value - total[k] : value * total[k], left);
    }
}

INLINE void strips(int logarithm, const float *x, float *y, int64_t length, int64_t stride,
                   int64_t width) {
    int64_t c = 0;
    for (; c + 4 * LANES <= width; c += 4 * LANES)
        strip(4, logarithm, x + c, y + c, length, stride, LANES);
    for (; c + LANES <= width; c += LANES) strip(1, logarithm, x + c, y + c, length, stride, LANES);
    if (c < width) strip(1, logarithm, x + c, y + c, length, stride, width - c);
}

static void columns(const float *x, float *y, int64_t length, int64_t stride, int64_t width,
                    int logarithm) {
    if (logarithm) strips(1, x, y, length, stride, width);
    else strips(0, x, y, length, stride, width);
}

// LANES rows that each fit a vector, turned into columns so that no step works across lanes.
static void short_rows(const float *x, float *y, int length, int logarithm) {
    vf block[LANES];
    UNROLLED_FOR (int r = 0; r < LANES; r++) block[r] = vf_load_n(x + r * length, length);
    vf_transpose(block);
    columns((float *)block, (float *)block, length, LANES, LANES, logarithm);
    vf_transpose(block);
    UNROLLED_FOR (int r = 0; r < LANES; r++) vf_store_n(y + r * length, block[r], length);
}

INLINE float row_peak(const float *x, int64_t body, int tail) {
    vf lowest = vf_set(-INFINITY), part[4] = {lowest, lowest, lowest, lowest};
    int64_t i = 0;
    for (; i + 4 * LANES <= body; i += 4 * LANES)
        UNROLLED_FOR (int k = 0; k < 4; k++)
            part[k] = vf_at_least(part[k], vf_load(x + i + k * LANES));
    for (; i < body; i += LANES) part[0] = vf_at_least(part[0], vf_load(x + i));
    if (tail)
        part[1] =
            vf_at_least(part[1], vf_select(vmask_first(tail), vf_load_n(x + body, tail), lowest));
    return vf_largest(vf_at_least(vf_at_least(part[0], part[1]), vf_at_least(part[2], part[3])));
}

INLINE float row_total(int logarithm, const float *x, float *y, int64_t body, int tail,
                       float peak) {
    enum { SEGMENT = 256 * LANES };  // summed apart, to bound the rounding error of long rows
    vf total = vf_zero();
    for (int64_t i = 0; i < body;) {
        vf part = vf_zero();
        for (int64_t end = body - i < SEGMENT ? body : i + SEGMENT; i < end; i += LANES) {
            vf shifted = vf_load(x + i) - peak, grown = vf_exp(shifted);
            part += grown;
            vf_store(y + i, logarithm ? shifted : grown);
        }
        total += part;
    }
    if (tail) {
        vf shifted = vf_load_n(x + body, tail) - peak, grown = vf_exp(shifted);
        total += vf_select(vmask_first(tail), grown, vf_zero());
        vf_store_n(y + body, logarithm ? shifted : grown, tail);
    }
    return vf_sum(total);
}

INLINE void finish_row(int logarithm, float *y, int64_t body, int tail, float total) {
    const float by = logarithm ? logf(total) : 1 / total;
    for (int64_t i = 0; i < body; i += LANES)
        vf_store(y + i, logarithm ? vf_load(y + i) - by : vf_load(y + i) * by);
    if (tail) {
        vf value = vf_load_n(y + body, tail);
        vf_store_n(y + body, logarithm ? value - by : value * by, tail);
    }
}

// Each stage takes several rows in turn, so that one row's latency hides behind the next.
INLINE void long_rows(int logarithm, const float *x, float *y, int64_t count, int64_t length) {
    enum { BATCH = 8 };
    const int tail = length % LANES, batch = length <= 512 ? BATCH : 1;
    const int64_t body = length - tail;
    for (; count > 0; count -= batch, x += batch * length, y += batch * length) {
        const int n = count < batch ? count : batch;
        float found[BATCH];
        for (int r = 0; r < n; r++) found[r] = row_peak(x + r * length, body, tail);
        for (int r = 0; r < n; r++)
            found[r] = row_total(logarithm, x + r * length, y + r * length, body, tail, found[r]);
        for (int r = 0; r < n; r++) finish_row(logarithm, y + r * length, body, tail, found[r]);
    }
}

static void rows(const float *x, float *y, int64_t count, int64_t length, int logarithm) {
    if (length <= LANES) {
        for (; count >= LANES; count -= LANES, x += LANES * length, y += LANES * length)
            short_rows(x, y, length, logarithm);
        if (count == 0) return;
        float rest[LANES * LANES] = {0};  // so that a row's result does not depend on its position
        memcpy(rest, x, count * length * sizeof *x);
        short_rows(rest, rest, length, logarithm);
        memcpy(y, rest, count * length * sizeof *y);
    } else if (logarithm) {
        long_rows(1, x, y, count, length);
    } else {
        long_rows(0, x, y, count, length);
    }
}

const SoftmaxOps TARGETED(softmax) = {rows, columns};
