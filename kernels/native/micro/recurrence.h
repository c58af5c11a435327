// One token's step of the layers that carry a state: linear attention, and short convolutions.
#pragma once
#include "targets.h"

// With S as [key_size, value_size]:  D = decay S;  u = rate (value - D^T key), or the value itself;
// S = D + key u^T;  output = scale S^T query, for each of `query_count` queries side by side.
typedef struct {
    int64_t key_size, value_size, query_count;
    int64_t decay_step;  // 1 if `decay` has a factor for each entry of the key, 0 if one for all
    int retrieves;       // whether the delta rule applies
    float rate, scale;
    const float *queries, *key, *value, *decay;
    const float *past;  // may be `state`
    float *state, *update, *outputs;
} LinearStep;

typedef struct {
    void (*step_by_key)(const LinearStep *);    // the state has a row for each entry of the key
    void (*step_by_value)(const LinearStep *);  // it is transposed
    // y = start + a b. `start` may be y, or NULL for zeros.
    void (*multiply_add)(float *y, const float *start, const float *a, const float *b, int64_t n);
} RecurrenceOps;

DECLARE_TARGETS(RecurrenceOps, recurrence)
