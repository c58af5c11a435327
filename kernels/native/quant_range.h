// How real numbers become 8-bit ones. Kernels compute with unsigned bytes: an int8 is the uint8
// that is 128 greater, with its top bit flipped.
#pragma once

typedef struct {
    int zero, low, high;  // the zero point and the limits, as unsigned bytes
    int flip;             // 0x80 for int8, otherwise 0
} QuantRange;

// The sum of two quantised values, in units of the result's scale:
// first * first_weight + second * second_weight + offset, the second as an unsigned byte.
typedef struct {
    float first_weight, second_weight, offset;
    int second_flip;
    QuantRange bounds;
} ByteSum;
