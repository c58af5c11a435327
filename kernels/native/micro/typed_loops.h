// Elementwise loops for the element types other than float32, and casts.
#pragma once
#include "element_types.h"
#include "targets.h"

// Takes three dense operands, needed or not. The result may be one of them. Returns true after a
// division by zero.
typedef int (*TypedLoop)(void *y, const void **operands, int64_t count);
typedef void (*CastLoop)(void *y, const void *x, int64_t count);

typedef struct {
    const char *name;
    int dtypes;  // a bit for each type of operand that it takes
    TypedLoop loop;
} TypedEntry;

typedef struct {
    const TypedEntry *entries;                     // up to one without a name
    TypedLoop selections[17];                      // Where, by the size of an item
    CastLoop casts[NUMERIC_TYPES][NUMERIC_TYPES];  // from, to; NULL unless both are numeric
} TypedOps;

DECLARE_TARGETS(TypedOps, typed_loops)
