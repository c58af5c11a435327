// Matrix products in float64, and in integers of 32 and 64 bits, which wrap.
#pragma once
#include "targets.h"

typedef enum { REALS, WHOLES_32, WHOLES_64, GEMM_KINDS } GemmKind;

// c = a b. Strides are in elements, and the rows of a are dense.
typedef struct {
    const char *a, *b;
    char *c;
    int64_t rows, depth, columns;  // each at least 1
    int64_t k_stride, n_stride;    // of b
    int64_t c_stride;
} TypedProduct;

typedef void (*TypedMultiply)(const TypedProduct *product);

typedef struct {
    // Each sum is taken in order, so its bits do not depend on the numbers of rows and columns.
    TypedMultiply by_tiles[GEMM_KINDS];
    // For a k_stride of 1: vectors run along the depth.
    TypedMultiply by_dots[GEMM_KINDS];
} TypedGemmOps;

DECLARE_TARGETS(TypedGemmOps, typed_gemm)
