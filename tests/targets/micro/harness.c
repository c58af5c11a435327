#include "harness.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SLOTS = 24, SLOT_SIZE = 1 << 20, GUARD_SIZE = 1 << 16 };

static char *slots[SLOTS], case_name[200];
static const char *target_name;
static int slots_used, guards_start;
static uint64_t random_state = 1;

void start_case(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(case_name, sizeof case_name, format, arguments);
    va_end(arguments);
    slots_used = 0;
}

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s, %s: ", target_name, case_name);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    _exit(1);
}

static void on_fault(int number) {
    fail(number == SIGILL ? "illegal instruction" : "stray memory access");
}

static uint32_t random_word(void) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(random_state >> 32);
}

int pick(int low, int high) { return low + (int)(random_word() % (uint32_t)(high - low + 1)); }
float uniform(float low, float high) {
    return low + (high - low) * (float)(random_word() >> 8) * 0x1p-24f;
}

static void *guarded(int64_t bytes) {
    EXPECT(slots_used < SLOTS && bytes <= SLOT_SIZE);
    return slots[slots_used++] + (guards_start ? 0 : SLOT_SIZE - bytes);
}

void *random_bytes(int64_t count) {
    uint8_t *bytes = guarded(count);
    EACH (i, count) bytes[i] = (uint8_t)(random_word() >> 24);
    return bytes;
}

float *random_floats(int64_t count) {
    float *values = guarded(count * sizeof(float));
    EACH (i, count) values[i] = uniform(-1, 1);
    return values;
}

float *maybe_floats(int64_t count) { return pick(0, 1) ? random_floats(count) : NULL; }

double *as_doubles(const float *values, int64_t count) {
    double *copy = guarded(count * sizeof(double));
    EACH (i, count) copy[i] = values[i];
    return copy;
}

void *copy_of(const void *values, int64_t bytes) { return memcpy(guarded(bytes), values, bytes); }

void expect_within(double got, double want, double error) {
    if (isfinite(want) ? fabs(got - want) <= error : isnan(want) ? isnan(got) : got == want) return;
    fail("got %.9g, not %.9g", got, want);
}

void expect_near(double got, double want, double tolerance) {
    expect_within(got, want, tolerance * (fabs(want) > 1 ? fabs(want) : 1));
}

void expect_all_near(const float *got, const double *want, int64_t count, double tolerance) {
    EACH (i, count) expect_near(got[i], want[i], tolerance);
}

static void map_slots(void) {
    const size_t stride = GUARD_SIZE + SLOT_SIZE;
    char *memory =
        mmap(NULL, SLOTS * stride + GUARD_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    EXPECT(memory != MAP_FAILED);
    EACH (i, SLOTS) {
        slots[i] = memory + i * stride + GUARD_SIZE;
        EXPECT(mprotect(slots[i], SLOT_SIZE, PROT_READ | PROT_WRITE) == 0);
    }
}

// Of the targets named in the arguments, tests those that this CPU has, and prints each that
// passes.
int main(int count, char **names) {
    map_slots();
    signal(SIGSEGV, on_fault), signal(SIGBUS, on_fault), signal(SIGILL, on_fault);
    for (int i = 1; i < count; i++)
        for (int set = 0; (target_name = set_name(set)); set++) {
            if (strcmp(names[i], target_name) || !(runnable_sets() >> set & 1)) continue;
            for (guards_start = 0; guards_start < 2; guards_start++)
                test_target(set_with_ancestors(set));
            puts(target_name);
        }
    return 0;
}
