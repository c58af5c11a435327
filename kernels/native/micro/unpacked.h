// A tile that reads a row-major b where it lies, for products too small to repay packing it.
#pragma once
#include "gemm.h"

typedef struct {
    // As GemmOps.panel, but for any number of columns, with rows of b `b_stride` floats apart. It
    // takes no table, no scales and no lookahead.
    void (*multiply)(const Panel *, int64_t b_stride);
} UnpackedOps;

DECLARE_TARGETS(UnpackedOps, unpacked)
