// All that passes, packers and the cache's key know of the CPU.
#pragma once
#include <stdint.h>

// Instruction sets, extensions included: a bit for each row of instruction_sets.h.
typedef uint32_t Isa;

typedef enum { VENDOR_OTHER, VENDOR_AMD, VENDOR_INTEL } Vendor;

typedef struct {
    Isa isa;
    int lanes;         // floats in a vector
    int has_byte_dot;  // AVX-512 VNNI, AVX-VNNI or NEON's dot product
    int has_bfloat16;
    Vendor vendor;
    int family;  // as CPUID numbers it: 0x19 is AMD's Zen 3 and 4, 0x1A is Zen 5. Elsewhere 0
    int64_t l1_bytes, l2_bytes;  // of data, for one core
    int64_t l3_bytes;            // shared; 0 if there is none
} Target;

// Sets are numbered from 0, which is portable C.
const char *set_name(int set);  // NULL after the last
int set_is_extension(int set);
Isa set_with_ancestors(int set);
Isa runnable_sets(void);  // those that this CPU runs and this build has

// For a runnable set, alone or with its runnable extensions.
Target target_for(int set, int with_extensions);
