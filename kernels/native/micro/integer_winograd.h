// The transforms of Winograd's F(4x4, 3x3), in integers that wrap around.
//
// Weights are transformed by 24 times the usual matrix, with its last row halved so that they fit
// into int16. The output transform then gives 576 times each sum, modulo 2^32. As 576 is 9 * 64 and
// 9 has an inverse, that leaves the exact sum if it lies within 2^25 of zero.
#pragma once
#include "../vec/integer.h"

#define TILE_INPUTS 6
#define POSITIONS (TILE_INPUTS * TILE_INPUTS)
#define TILE_OUTPUTS 4
#define INVERSE_OF_NINE 0x38E38E39u

INLINE void transform_inputs(const vh d[TILE_INPUTS], vh y[TILE_INPUTS]) {
    const vh outer = d[4] - d[2], inner = d[3] - d[1];
    const vh even = d[4] - (d[2] << 2), odd = d[3] - (d[1] << 2);
    y[0] = ((d[0] - d[2]) << 2) + outer;
    y[1] = even + odd;
    y[2] = even - odd;
    y[3] = outer + (inner + inner);
    y[4] = outer - (inner + inner);
    y[5] = d[5] - d[3] - (inner << 2);
}

// One vector of channels of a Winograd tile of bytes. Strides are in bytes.
INLINE void transform_tile(const uint8_t *x, int64_t line_stride, int64_t pixel_stride, uint8_t *y,
                           int64_t position_stride) {
    vh lines[TILE_INPUTS][TILE_INPUTS], d[TILE_INPUTS], t[TILE_INPUTS];
    UNROLLED_FOR (int i = 0; i < TILE_INPUTS; i++, x += line_stride) {
        UNROLLED_FOR (int j = 0; j < TILE_INPUTS; j++) d[j] = vh_load_bytes(x + j * pixel_stride);
        transform_inputs(d, lines[i]);
    }
    UNROLLED_FOR (int j = 0; j < TILE_INPUTS; j++) {
        UNROLLED_FOR (int i = 0; i < TILE_INPUTS; i++) d[i] = lines[i][j];
        transform_inputs(d, t);
        UNROLLED_FOR (int i = 0; i < TILE_INPUTS; i++, y += position_stride) vi_store(y, (vi)t[i]);
    }
}

INLINE void transform_products(const vu m[TILE_INPUTS], vu y[TILE_OUTPUTS]) {
    const vu near_sum = m[1] + m[2], near_difference = m[1] - m[2];
    const vu far_sum = m[3] + m[4], far_difference = (m[3] - m[4]) << 1;
    y[0] = m[0] + near_sum + far_sum;
    y[1] = near_difference + far_difference;
    y[2] = near_sum + (far_sum << 2);
    y[3] = near_difference + (far_difference << 2) + (m[5] + m[5]);
}

// Vector `v` of a Winograd tile's products, whose positions run down each column, as sums line by
// line.
INLINE void recover_sums(vi products[POSITIONS][STRIP_VECTORS], int v, vi start,
                         vi sums[][STRIP_VECTORS]) {
    vu columns[TILE_INPUTS][TILE_OUTPUTS], m[TILE_INPUTS], y[TILE_OUTPUTS];
    UNROLLED_FOR (int j = 0; j < TILE_INPUTS; j++) {
        UNROLLED_FOR (int i = 0; i < TILE_INPUTS; i++) m[i] = (vu)products[j * TILE_INPUTS + i][v];
        transform_products(m, columns[j]);
    }
    UNROLLED_FOR (int i = 0; i < TILE_OUTPUTS; i++) {
        UNROLLED_FOR (int j = 0; j < TILE_INPUTS; j++) m[j] = columns[j][i];
        transform_products(m, y);
        UNROLLED_FOR (int j = 0; j < TILE_OUTPUTS; j++)
            sums[i * TILE_OUTPUTS + j][v] = vi_add((vi)(y[j] * INVERSE_OF_NINE) >> 6, start);
    }
}
