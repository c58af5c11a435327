// Packs a panel of 8-bit weights at about the speed of a copy.
#pragma once
#include "../vec/integer.h"
#include "integer_gemm.h"

#if HAS_BYTE_DOT
enum { WORD_VALUES = 4 };
#else
enum { WORD_VALUES = 2 };
#endif

// For each of `columns` columns, `count` weights as the low bytes of a lane. The rest are zero.
INLINE vu read_words(const PanelSource *s, const uint8_t *first, int64_t columns, int64_t count) {
    vu words = {0};
    if (s->n_stride == 1 && columns >= LANES) {
        UNROLLED_FOR (int k = 0; k < WORD_VALUES; k++)
            if (k < count) words |= (vu)vi_load_bytes(first + k * s->k_stride) << 8 * k;
        return words;
    }
    uint32_t lanes[LANES] = {0};
    for (int n = 0; n < LANES && n < columns; n++, first += s->n_stride)
        if (s->k_stride == 1 && count == WORD_VALUES) memcpy(lanes + n, first, WORD_VALUES);
        else
            for (int k = 0; k < count; k++) lanes[n] |= (uint32_t)first[k * s->k_stride] << 8 * k;
    return (vu)vi_load(lanes);
}

static void pack_quickly(const PanelSource *shared, char *panel, int32_t *sums) {
    const PanelSource s = *shared;
    vi totals[STRIP_VECTORS] = {0};
    for (int64_t run = 0; run < s.run_count; run++)
        for (int64_t k = 0; k < s.run_length; k += WORD_VALUES) {
            const int64_t count = s.run_length - k < WORD_VALUES ? s.run_length - k : WORD_VALUES;
            const uint8_t *row = s.weights + (run * s.run_length + k) * s.k_stride;
            const uint32_t flips = s.flip * 0x01010101u >> (32 - 8 * count);
            for (int n = 0; n < s.columns; n += LANES, panel += sizeof(vi)) {
                vi words = (vi)(read_words(&s, row + n * s.n_stride, s.columns - n, count) ^ flips);
#if HAS_BYTE_DOT
                totals[n / LANES] = vi_dot_bytes(totals[n / LANES], vi_set(0x01010101), words);
#else
                const vi zeros = vi_load(s.zeros + n);
                const vi first = ((words & 0xFF) ^ 0x80) - 128 - zeros;
                const vi second = count > 1 ? (words >> 8 ^ 0x80) - 128 - zeros : vi_set(0);
                totals[n / LANES] = vi_add(totals[n / LANES], first + second);
                words = (vi)(((vu)first & 0xFFFF) | (vu)second << 16);
#endif
                vi_store(panel, words);
            }
        }
    for (int n = 0; n < s.columns; n++) {
        const uint32_t uncentred = WORD_VALUES == 4 ? s.run_count * s.run_length : 0;
        sums[n] = (int32_t)(totals[n / LANES][n % LANES] - uncentred * s.zeros[n]);
    }
}
