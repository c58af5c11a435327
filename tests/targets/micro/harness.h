// Each family's file defines `test_target`, which runs twice for every target that the CPU has:
// with an inaccessible page just after each buffer, and then just before it.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "target.h"

void test_target(Isa isa);

// Names what follows in any report of a failure, and takes back all buffers.
void start_case(const char *format, ...) __attribute__((format(printf, 1, 2)));

int pick(int low, int high);  // both included
float uniform(float low, float high);

void *random_bytes(int64_t count);
float *random_floats(int64_t count);  // from -1 to 1
float *maybe_floats(int64_t count);   // or NULL, half of the time
// A copy in which to write the answer, so that what must stay untouched is compared too.
double *as_doubles(const float *values, int64_t count);
void *copy_of(const void *values, int64_t bytes);

void fail(const char *format, ...) __attribute__((format(printf, 1, 2), noreturn));
#define EXPECT(condition) ((condition) ? (void)0 : fail("line %d: %s", __LINE__, #condition))
// Infinities and NaN must match exactly.
void expect_within(double got, double want, double error);
// The tolerance is absolute below 1 and relative above.
void expect_near(double got, double want, double tolerance);
void expect_all_near(const float *got, const double *want, int64_t count, double tolerance);

#define EACH(i, count) for (int64_t i = 0; i < (count); i++)
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

// Enough for every tail after four of the widest vectors.
enum { LONGEST = 81 };

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }
static inline double clamp(double x, double low, double high) {
    return x < low ? low : x > high ? high : x;
}
static inline double entry_or(const float *values, int64_t i, double absent) {
    return values ? values[i] : absent;
}
static inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static inline float maybe_limit(float limit) { return pick(0, 2) ? limit * INFINITY : limit; }
