// A tile's depth loop on Arm's matrix instructions, which add a 2x2 block of sums at once from two
// rows and two columns of two 32-bit words each. That is twice the work of a dot product, on the
// same packed panels: a vector holds one word of four columns, and two such vectors are interleaved
// as they are loaded.
//
// The file that includes this defines the types `Sums` (a vector) and `Operand` (of a row), and
// MATRIX_STEP(sums, rows, columns) and DOT_STEP(sums, word, columns) on vectors of words.
#pragma once
#include "vec.h"

enum { TILE_VECTORS = REGISTERS / 8 };

// From two rows of four sums to two 2x2 blocks, and back.
INLINE void regroup(Sums sums[][TILE_VECTORS], int rows, int vectors) {
    UNROLLED_FOR (int r = 0; r + 1 < rows; r += 2)
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            const uint64x2_t upper = (uint64x2_t)sums[r][v], lower = (uint64x2_t)sums[r + 1][v];
            sums[r][v] = (Sums)vzip1q_u64(upper, lower);
            sums[r + 1][v] = (Sums)vzip2q_u64(upper, lower);
        }
}

INLINE uint32x2_t two_words(const Operand *row, int64_t byte) {
    return vreinterpret_u32_u8(vld1_u8((const uint8_t *)row + byte));
}

// Adds an even number of steps, whose words start `offset` bytes into each row.
INLINE void add_steps_in_twos(Sums sums[][TILE_VECTORS], const Operand *const *x, int64_t offset,
                              const char *panel, int64_t steps, int rows, int vectors) {
    regroup(sums, rows, vectors);
    for (; steps > 0; steps -= 2, offset += 8, panel += 2 * vectors * sizeof(vi)) {
        uint32x4_t words[4];
        UNROLLED_FOR (int r = 0; r < rows; r += 2)
            words[r / 2] = vcombine_u32(two_words(x[r], offset),
                                        two_words(x[r + 1 < rows ? r + 1 : r], offset));
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            const uint32x4_t first = (uint32x4_t)vld1q_u8((const uint8_t *)panel + 16 * v);
            const uint32x4_t second =
                (uint32x4_t)vld1q_u8((const uint8_t *)panel + 16 * (vectors + v));
            const uint32x4_t left = vzip1q_u32(first, second), right = vzip2q_u32(first, second);
            UNROLLED_FOR (int r = 0; r + 1 < rows; r += 2) {
                sums[r][v] = MATRIX_STEP(sums[r][v], words[r / 2], left);
                sums[r + 1][v] = MATRIX_STEP(sums[r + 1][v], words[r / 2], right);
            }
            if (rows % 2) {
                Sums *last = &sums[rows - 1][v];
                *last = DOT_STEP(*last, vdupq_laneq_u32(words[rows / 2], 0), first);
                *last = DOT_STEP(*last, vdupq_laneq_u32(words[rows / 2], 1), second);
            }
            __asm__ volatile("");  // or GCC loads all the columns first, and spills sums for them
        }
    }
    regroup(sums, rows, vectors);
}
