// Gathers and scatters that check each index as they use it.
#include "lookup.h"

#include "runs.h"

typedef void (*Action)(char *to, const char *from, int64_t offset, int64_t bytes);

// One volatile load, so that the value checked is the value used even if a feed is being changed.
INLINE int64_t load_index(const char *at, int is_wide) {
    return is_wide ? *(const volatile int64_t *)at : *(const volatile int32_t *)at;
}

INLINE int visit(Plane p, Lookup lookup, BadIndex *bad, Action act, int is_wide, int64_t bytes) {
    for (int64_t r = 0; r < p.rows.size; r++) {
        char *to = p.target + r * p.rows.target;
        const char *from = p.source + r * p.rows.source, *at = p.index + r * p.rows.index;
        for (int64_t left = p.columns.size; left; left--) {
            int64_t value = load_index(at, is_wide);
            uint64_t index = value < 0 ? value + lookup.limit : value;
            if (__builtin_expect(index >= (uint64_t)lookup.limit, 0))
                return *bad = (BadIndex){at, value}, 1;
            act(to, from, index * lookup.stride, bytes);
            to += p.columns.target, from += p.columns.source, at += p.columns.index;
        }
    }
    return 0;
}

INLINE int visit_sized(const Plane *p, const Lookup *lookup, BadIndex *bad, Action act,
                       int64_t bytes) {
    return lookup->is_wide ? visit(*p, *lookup, bad, act, 1, bytes)
                           : visit(*p, *lookup, bad, act, 0, bytes);
}

INLINE void fetch(char *to, const char *from, int64_t offset, int64_t bytes) {
    copy_run(to, from + offset, bytes);
}

INLINE void place(char *to, const char *from, int64_t offset, int64_t bytes) {
    copy_run(to + offset, from, bytes);
}

INLINE void add_offset(char *to, const char *from, int64_t offset, int64_t bytes) {
    *(int64_t *)to += offset;
}

// A gather of single words whose indices and results lie side by side.

enum { ELEMENTS_AHEAD = 512 };

#if defined(__AVX512F__)

// Returns 0 if one is out of range.
INLINE int gather_lanes(char *to, const char *from, const char *at, Lookup lookup, vi lane_offsets,
                        int is_wide) {
    __m512i limit = _mm512_set1_epi32(lookup.limit), index;
    if (is_wide) {
        // Saturation keeps an index that does not fit in 32 bits out of range.
        __m256i low = _mm512_cvtsepi64_epi32(((const volatile __m512i_u *)at)[0]);
        __m256i high = _mm512_cvtsepi64_epi32(((const volatile __m512i_u *)at)[1]);
        index = _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
    } else {
        index = *(const volatile __m512i_u *)at;
    }
    index = _mm512_mask_add_epi32(index, _mm512_movepi32_mask(index), index, limit);
    if (_mm512_cmpge_epu32_mask(index, limit)) return 0;
    vi offsets = (vi)index * (int32_t)lookup.stride + lane_offsets;
    vf_store((float *)to, _mm512_i32gather_ps((__m512i)offsets, from, 1));
    return 1;
}

// Random reads and short rows both defeat the hardware's prefetcher, so later rows are asked for.
INLINE int gather_words(Plane p, Lookup lookup, BadIndex *bad, int is_wide) {
    const int64_t width = is_wide ? 8 : 4, columns = p.columns.size;
    const int64_t ahead = (ELEMENTS_AHEAD + columns - 1) / columns;
    vi lane_offsets;
    UNROLLED_FOR (int i = 0; i < LANES; i++) lane_offsets[i] = i * p.columns.source;
    for (int64_t r = 0; r < p.rows.size; r++) {
        char *to = p.target + r * p.rows.target;
        const char *from = p.source + r * p.rows.source, *at = p.index + r * p.rows.index;
        for (int64_t next = 0; next < columns; next += LANES) {
            int64_t c = next < columns - LANES ? next : columns - LANES;
            const char *later = at + ahead * p.rows.index + c * width;
            __builtin_prefetch(later, 0, 2);
            if (is_wide) __builtin_prefetch(later + 64, 0, 2);
            __builtin_prefetch(to + ahead * p.rows.target + c * 4, 1, 2);
            __builtin_prefetch(from + ahead * p.rows.source + c * 4, 0, 2);
            if (gather_lanes(to + c * 4, from + c * p.columns.source, at + c * width, lookup,
                             lane_offsets, is_wide))
                continue;
            return visit(p, lookup, bad, fetch, is_wide, 4);  // to say which index it is
        }
    }
    return 0;
}

#else

// Narrower vectors gather more slowly than single loads. Returns 0 if an index is out of range.
INLINE int gather_rows(Plane p, uint64_t limit, int64_t stride, int64_t step, int is_wide) {
    const int64_t width = is_wide ? 8 : 4, columns = p.columns.size;
    const int64_t ahead = (ELEMENTS_AHEAD + columns - 1) / columns;
    for (int64_t r = 0; r < p.rows.size; r++)
        for (int64_t next = 0; next < columns; next += LANES) {
            const int64_t c = next < columns - LANES ? next : columns - LANES;
            char *to = p.target + r * p.rows.target + 4 * c;
            const char *from = p.source + r * p.rows.source + c * step;
            const char *at = p.index + r * p.rows.index + c * width;
            if (step) {  // the rows may be those of a narrow strip
                __builtin_prefetch(at + ahead * p.rows.index, 0, 2);
                __builtin_prefetch(to + ahead * p.rows.target, 1, 2);
            }
            UNROLLED_FOR (int i = 0; i < LANES; i++) {
                uint64_t index = load_index(at + i * width, is_wide);
                if (__builtin_expect(index >= limit, 0) && (index += limit) >= limit) return 0;
                memcpy(to + 4 * i, from + i * step + index * stride, 4);
            }
        }
    return 1;
}

INLINE int gather_words(Plane p, Lookup lookup, BadIndex *bad, int is_wide) {
    const int64_t stride = lookup.stride, step = p.columns.source;
    int is_done;
    if (stride == 4 && step == 0) is_done = gather_rows(p, lookup.limit, 4, 0, is_wide);
    else if (step == 4) is_done = gather_rows(p, lookup.limit, stride, 4, is_wide);
    else is_done = gather_rows(p, lookup.limit, stride, step, is_wide);
    return is_done ? 0 : visit(p, lookup, bad, fetch, is_wide, 4);  // to say which index it is
}

#endif

static int gather(const Plane *p, const Lookup *lookup, BadIndex *bad) {
    if (p->bytes == 4 && p->columns.size >= LANES && p->columns.target == 4 &&
        p->columns.index == (lookup->is_wide ? 8 : 4) &&
        lookup->limit * lookup->stride + LANES * p->columns.source < INT32_MAX)
        return lookup->is_wide ? gather_words(*p, *lookup, bad, 1)
                               : gather_words(*p, *lookup, bad, 0);
    RETURN_BY_SIZE(p->bytes, visit_sized, p, lookup, bad, fetch)
}

static int scatter(const Plane *p, const Lookup *lookup, BadIndex *bad) {
    RETURN_BY_SIZE(p->bytes, visit_sized, p, lookup, bad, place)
}

static int locate(const Plane *p, const Lookup *lookup, BadIndex *bad) {
    return visit_sized(p, lookup, bad, add_offset, sizeof(int64_t));
}

#define REDUCTION(name, T, combined)                                                    \
    INLINE void name##_run(char *to, const char *from, int64_t offset, int64_t bytes) { \
        T *restrict total = (T *)(to + offset);                                         \
        for (int64_t i = 0; i < bytes / (int64_t)sizeof(T); i++) {                      \
            T a = total[i], b = ((const T *)from)[i];                                   \
            total[i] = combined;                                                        \
        }                                                                               \
    }                                                                                   \
    static int name(const Plane *p, const Lookup *lookup, BadIndex *bad) {              \
        if (p->bytes == sizeof(T))                                                      \
            return visit(*p, *lookup, bad, name##_run, lookup->is_wide, sizeof(T));     \
        return visit(*p, *lookup, bad, name##_run, lookup->is_wide, p->bytes);          \
    }

// Signed sums and products wrap around just as unsigned ones do. The 1u keeps uint16 unsigned.
#define ARITHMETIC(T) REDUCTION(add_##T, T, a + b) REDUCTION(multiply_##T, T, 1u * a * b)
// NaN is tested apart, so that the comparison needs no branch.
#define EXTREMES(T)                                       \
    REDUCTION(maximum_##T, T, b != b ? b : b > a ? b : a) \
    REDUCTION(minimum_##T, T, b != b ? b : b < a ? b : a)
#define INTEGERS(bits)         \
    ARITHMETIC(uint##bits##_t) \
    EXTREMES(uint##bits##_t)   \
    EXTREMES(int##bits##_t)

INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)
ARITHMETIC(float)
EXTREMES(float)
ARITHMETIC(double)
EXTREMES(double)

#define ROW(Sum, T) {add_##Sum, multiply_##Sum, maximum_##T, minimum_##T}

const LookupOps TARGETED(lookup) = {
    gather,
    locate,
    scatter,
    {
        [SIGNED] = {ROW(uint8_t, int8_t), ROW(uint16_t, int16_t), ROW(uint32_t, int32_t),
                    ROW(uint64_t, int64_t)},
        [UNSIGNED] = {ROW(uint8_t, uint8_t), ROW(uint16_t, uint16_t), ROW(uint32_t, uint32_t),
                      ROW(uint64_t, uint64_t)},
        [REAL] = {[2] = ROW(float, float), [3] = ROW(double, double)},
    }};
