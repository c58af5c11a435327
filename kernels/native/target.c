#include "target.h"

#include <stddef.h>

#include "instruction_sets.h"
#include "system.h"

#ifndef LEFT_OUT
#define LEFT_OUT 0  // the sets that the compiler lacks
#endif

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { FMA = 1 << 12, OSXSAVE = 1 << 27, AVX = 1 << 28, F16C = 1 << 29 };
enum { AVX2 = 1 << 5, BMI2 = 1 << 8, AVX512_F = 1 << 16, AVX512_DQ = 1 << 17, AVX512_BW = 1 << 30 };
#define AVX512_VL (1u << 31)
enum { YMM = 0x06, ZMM = 0xE6 };

static uint32_t cpuid(unsigned leaf, unsigned subleaf, int word) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
    return words[word];
}

// Wide registers are of no use unless the system saves them when it switches threads.
static uint32_t saved_registers(void) {
    uint32_t low = 0, high;
    if (cpuid(1, 0, ECX) & OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static void identify(Target *target) {
    const uint32_t name = cpuid(0, 0, EBX), version = cpuid(1, 0, EAX), family = version >> 8 & 15;
    if (name == signature_AMD_ebx) target->vendor = VENDOR_AMD;
    if (name == signature_INTEL_ebx) target->vendor = VENDOR_INTEL;
    target->family = (int)(family == 15 ? family + (version >> 20 & 255) : family);
}

#define CPUID(leaf, subleaf, word, bits) ((cpuid(leaf, subleaf, word) & (bits)) == (bits))
#define SAVES(registers) ((saved_registers() & (registers)) == (registers))
#else
static void identify(Target *target) { (void)target; }
#define CPUID(...) 0
#define SAVES(registers) 0
#endif
#define ARM_HAS(feature) (system_arm_features() & (feature))

#define DESCRIBE(name, parent, lanes, traits, ...) {#name, SET_##parent, lanes, traits},
static const struct {
    const char *name;
    int parent, lanes, traits;
} SETS[] = {INSTRUCTION_SETS(DESCRIBE)};

const char *set_name(int set) { return set < SET_COUNT ? SETS[set].name : NULL; }
int set_is_extension(int set) { return SETS[set].traits & EXTENSION; }
Isa set_with_ancestors(int set) {
    return 1u << set | (set ? set_with_ancestors(SETS[set].parent) : 0);
}

Isa runnable_sets(void) {
    static Isa sets;  // asked once, because CPUID is slow in a virtual machine
    if (sets) return sets;
    sets = SET_BIT(portable);
#define DETECT(name, parent, lanes, traits, flags, instruction, is_reported)        \
    if ((sets & SET_BIT(parent)) && !((LEFT_OUT) & SET_BIT(name)) && (is_reported)) \
        sets |= SET_BIT(name);
    INSTRUCTION_SETS(DETECT)
    return sets;
}

static int base_of(int set) { return set_is_extension(set) ? base_of(SETS[set].parent) : set; }

Target target_for(int set, int with_extensions) {
    Target target = {.isa = set_with_ancestors(set), .lanes = SETS[set].lanes};
    for (int other = 0; other < SET_COUNT; other++) {
        if (with_extensions && base_of(other) == set) target.isa |= runnable_sets() & 1u << other;
        if (!(target.isa >> other & 1)) continue;
        if (SETS[other].traits & BYTE_DOT) target.has_byte_dot = 1;
        if (SETS[other].traits & BFLOAT16_DOT) target.has_bfloat16 = 1;
    }
    identify(&target);
    int64_t caches[CACHE_LEVELS] = {32 << 10, 1 << 20, 0};  // kept where the system does not say
    system_cache_sizes(caches);
    target.l1_bytes = caches[0], target.l2_bytes = caches[1], target.l3_bytes = caches[2];
    return target;
}
