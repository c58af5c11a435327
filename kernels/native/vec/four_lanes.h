// What NEON and portable C share: four lanes, with masks and partial access spelt in plain C.
#pragma once

#define LANES 4
typedef float vf __attribute__((vector_size(16)));
typedef int32_t vi __attribute__((vector_size(16)));
typedef vi vmask;

// For what takes many instructions in portable C. Inlined into every tile, it would take longer to
// compile than the faster targets do.
#if defined(TARGET_PORTABLE)
#define BULKY static __attribute__((noinline, unused))
#else
#define BULKY INLINE
#endif

INLINE vf vf_set(float x) { return (vf){x, x, x, x}; }

BULKY vf vf_load_n(const float *p, int n) {
    return (vf){n > 0 ? p[0] : 0, n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, n > 3 ? p[3] : 0};
}

BULKY void vf_store_n(float *p, vf v, int n) {
    UNROLLED_FOR (int i = 0; i < LANES; i++)
        if (i < n) p[i] = v[i];
}

INLINE vmask vf_less(vf a, vf b) { return a < b; }
INLINE vmask vf_less_equal(vf a, vf b) { return a <= b; }
INLINE vmask vf_equal(vf a, vf b) { return a == b; }
INLINE vf vf_select(vmask mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE int vmask_any(vmask mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }
INLINE vf vf_at_least(vf x, vf low) { return vf_select(x < low, low, x); }
INLINE vf vf_at_most(vf x, vf high) { return vf_select(high < x, high, x); }

INLINE vf vf_load_bfloat16(const uint16_t *p) {
    typedef uint32_t words __attribute__((vector_size(16)));
    return (vf)((words){p[0], p[1], p[2], p[3]} << 16);
}

INLINE void vf_transpose(vf rows[LANES]) {
    vf a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    UNROLLED_FOR (int i = 0; i < LANES; i++) rows[i] = (vf){a[i], b[i], c[i], d[i]};
}
