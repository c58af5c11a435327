// The numeric element types, by ONNX's numbers.
#pragma once

enum {
    TYPE_FLOAT32 = 1,
    TYPE_UINT8 = 2,
    TYPE_INT8 = 3,
    TYPE_UINT16 = 4,
    TYPE_INT16 = 5,
    TYPE_INT32 = 6,
    TYPE_INT64 = 7,
    TYPE_BOOL = 9,
    TYPE_FLOAT64 = 11,
    TYPE_UINT32 = 12,
    TYPE_UINT64 = 13,
    NUMERIC_TYPES  // one more than the last
};
