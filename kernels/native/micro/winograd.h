// Winograd's transforms over channels-last pixels, along one axis or two.
//
// A transform of n points evaluates at 0, at n / 2 - 1 pairs of opposite numbers, and at infinity,
// in that order. It gives n - taps + 1 outputs, so one transform serves several filter lengths.
#pragma once
#include "targets.h"

enum { MAX_POINTS = 10, MAX_PAIRS = MAX_POINTS / 2 - 1, MAX_CONTRAST = 32 };

// The positive number of each pair, by n / 2 - 2. They are spread around 1 to keep rounding small.
static const float WINOGRAD_PAIRS[MAX_PAIRS][MAX_PAIRS] = {
    {1.0f},
    {0.625f, 1.5f},
    {0.5f, 1.0f, 2.0f},
    {0.375f, 0.8125f, 1.25f, 2.5f},
};

// A tile's pixels: `origin` is the offset in floats of its first, which may lie in the padding.
typedef struct {
    int64_t origin;
    int16_t top, bottom, left, right;  // the part that is inside the tensor
} Patch;

typedef struct {
    int points, outputs, is_square;
    const Patch *patches;
    int64_t count;
    float *pixels;
    int64_t step_y, step_x, channels;
    // Point p of tile t is at transformed + p * point_step + t * tile_step.
    float *transformed;
    int64_t point_step, tile_step;
    float slope;                   // input only: of a leaky ReLU
    const float *bias, *residual;  // output only, like the clamp; either may be NULL
    float low, high;
} Transform;

typedef struct {
    // The rounding error of a tile's largest value reaches all its outputs. So a tile is `even`
    // only if it is finite, and the window of each output in `outputs` holds a value within
    // MAX_CONTRAST of that largest. Transforms the even tiles, leaving no gaps for the others, and
    // counts them.
    int64_t (*input)(const Transform *, const Patch *outputs, char *is_even);
    void (*output)(const Transform *);
    // to[i] = the sum over t of factors[t] * from[t * count + i], for whole vectors.
    void (*combine)(float *to, const float *from, const float *factors, int taps, int64_t count);
} WinogradOps;

DECLARE_TARGETS(WinogradOps, winograd)
