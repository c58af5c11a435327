#pragma once
#include "targets.h"

enum { SVM_LINEAR, SVM_POLY, SVM_RBF, SVM_SIGMOID };
enum { SVM_PANEL = 32, SVM_ROWS = 4 };

// The vectors lie in panels of [features][SVM_PANEL]. The last is filled up with zeros.
typedef struct {
    const float *panels;
    int64_t panel_count, features;
    int kind;
    float gamma, offset, degree;
} SupportVectors;

typedef struct {
    // The kernel function of up to SVM_ROWS rows and every vector, as [rows][panels * SVM_PANEL].
    void (*similarities)(float *out, const float *x, int rows, const SupportVectors *vectors);
    // In double, because a machine's weights are large and cancel.
    double (*dot)(const float *a, const float *b, int64_t count);
} SupportVectorOps;

DECLARE_TARGETS(SupportVectorOps, support_vectors)
