#pragma once
#include "../float16.h"
#include "four_lanes.h"

#define REGISTERS 16
#define EACH_LANE(function, x) \
    ((vf){function(x[0]), function(x[1]), function(x[2]), function(x[3])})

INLINE vf vf_fma(vf a, vf b, vf c) { return a * b + c; }
INLINE vf vf_sqrt(vf x) { return EACH_LANE(sqrtf, x); }
BULKY vf vf_round(vf x) { return EACH_LANE(rintf, x); }
BULKY vf vf_floor(vf x) { return EACH_LANE(floorf, x); }
BULKY vf vf_ceil(vf x) { return EACH_LANE(ceilf, x); }

INLINE float vf_sum(vf x) { return (x[0] + x[2]) + (x[1] + x[3]); }
BULKY float vf_largest(vf x) { return fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])); }
BULKY float vf_smallest(vf x) { return fminf(fminf(x[0], x[1]), fminf(x[2], x[3])); }

BULKY vf vf_load_float16(const uint16_t *p) { return EACH_LANE(float16_to_float, p); }

BULKY void vf_store_float16(uint16_t *p, vf v) {
    for (int i = 0; i < LANES; i++) p[i] = float_to_float16(v[i]);
}
