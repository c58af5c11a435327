// Scores rows with an ensemble of decision trees.
//
// A row's features first become 32-bit keys, one for each column, so that every test has one form:
// `(key & mask) <= threshold`. For a comparison, the key keeps the numbers' order and the mask is
// all ones. For a set of categories, the key has a bit for each of 32 sets, and the mask picks one.
// A node's children are neighbours and a leaf leads to itself, so many walks go on side by side
// without a branch. Gathers would do the same with more instructions on most CPUs.
#pragma once
#include <stdint.h>

enum { WALKS = 16 };                                          // how many go on side by side
enum { FOREST_AVERAGE, FOREST_SUM, FOREST_MIN, FOREST_MAX };  // numbered as in TreeEnsemble

// A leaf has mask 0 and column 0, and its threshold is the number of its first vote.
typedef struct {
    uint32_t mask, threshold;
    uint32_t column;  // times WALKS
    uint32_t next;    // the slot after a passed test; after a failed one, the slot behind that
} Slot;

// The key of a comparison is the bits of a float32, or the rank of a float64 among `values`.
// That of sets is `memberships[first_membership + i]`, where i is the feature's place among
// `values`, or value_count for another number, or value_count + 1 for NaN.
typedef struct {
    int64_t feature, first_value, value_count;
    int64_t first_membership;  // negative for a comparison
    int64_t nan_key;
} Column;

typedef struct {
    const Slot *slots;  // the roots come first
    const Column *columns;
    const double *values;  // ascending within a column
    const uint32_t *memberships;
    const double *weights;   // of each vote
    const int32_t *targets;  // of each vote, complemented for a leaf's last
    const double *base;
    int64_t tree_count, column_count, target_count;
    int aggregate;
    int takes_doubles;
    int keys_on_demand;  // for rows so wide that most keys would never be read
} Forest;

// `keys` has room for rows x columns, unless they are made on demand.
void forest_score(const Forest *forest, const void *x, int64_t width, int64_t rows, uint32_t *keys,
                  double *scores);
