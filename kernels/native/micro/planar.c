#include "planar.h"

#include "vec/vec.h"

enum { MOST_OUTPUTS = 4, VECTORS = REGISTERS > 16 ? 4 : 3 };

// `left` pixels remain for each vector.
INLINE void strip(int outputs, int vectors, const Correlation *c, int64_t first, int64_t left) {
#define EACH_SUM                               \
    UNROLLED_FOR (int o = 0; o < outputs; o++) \
        UNROLLED_FOR (int v = 0; v < vectors; v++)
    vf sums[MOST_OUTPUTS][VECTORS], x[VECTORS];
    EACH_SUM sums[o][v] = vf_set(c->bias ? c->bias[o] : 0);
    for (const PlanarTap *tap = c->taps; tap < c->taps + c->tap_count; tap++) {
        const float *pixels = c->x + first + tap->offset, *weights = c->weights + tap->weight;
        for (int64_t i = 0; i < c->inputs; i++, pixels += c->x_stride, weights += c->input_stride) {
            UNROLLED_FOR (int v = 0; v < vectors; v++)
                x[v] = vf_load_upto(pixels + v * LANES, left);
            EACH_SUM sums[o][v] = vf_fma(x[v], vf_set(weights[o * c->output_stride]), sums[o][v]);
        }
    }
    EACH_SUM vf_store_upto(c->y + o * c->y_stride + first + v * LANES, sums[o][v], left);
}

INLINE void strips(int outputs, const Correlation *c) {
    int64_t i = 0;
    for (; i + VECTORS * LANES <= c->length; i += VECTORS * LANES)
        strip(outputs, VECTORS, c, i, LANES);
    // Overlapping the strip before costs less than single vectors, which wait for each sum.
    if (i && i < c->length) return strip(outputs, VECTORS, c, c->length - VECTORS * LANES, LANES);
    for (; i < c->length; i += LANES) strip(outputs, 1, c, i, c->length - i);
}

static void correlate(const Correlation *shared) {
    Correlation c = *shared;  // stores cannot alias a copy
    for (;;) {
        if (c.outputs == 1) return strips(1, &c);
        if (c.outputs == 2) return strips(2, &c);
        if (c.outputs == 3) return strips(3, &c);
        strips(MOST_OUTPUTS, &c);
        if ((c.outputs -= MOST_OUTPUTS) == 0) return;
        c.weights += MOST_OUTPUTS * c.output_stride, c.y += MOST_OUTPUTS * c.y_stride;
        c.bias = c.bias ? c.bias + MOST_OUTPUTS : NULL;
    }
}

const PlanarOps TARGETED(planar) = {correlate};
