// Every instruction set that micro-kernels are built for. To add one, add a row: the build
// (tools/native_build.py reads this file), the detection and each family's list follow from it.
//
// A row has the set's name; the set that it builds on; the floats in a vector; its traits; its own
// compiler flags; an instruction that an assembler must know; and how to ask the CPU for it.
// Where a CPU runs several, the last row that a family was built for wins.
#pragma once

enum {
    EXTENSION = 1,  // built only for the families that name it in a `// Also built for:` line
    BYTE_DOT = 2,
    BFLOAT16_DOT = 4,
};

// clang-format off
#define X86_64_SETS(X) \
    X(avx2, portable, 8, 0, "-mavx2 -mfma -mf16c -mbmi2", "vpaddd %ymm0, %ymm0, %ymm0", \
      SAVES(YMM) && CPUID(1, 0, ECX, AVX | FMA | F16C) && CPUID(7, 0, EBX, AVX2 | BMI2)) \
    X(avxvnni, avx2, 8, EXTENSION | BYTE_DOT, "-mavxvnni", "{vex} vpdpbusd %ymm0, %ymm0, %ymm0", \
      CPUID(7, 1, EAX, 1 << 4)) \
    X(avx512, avx2, 16, 0, "-mavx512f -mavx512bw -mavx512dq -mavx512vl", "kandq %k1, %k1, %k1", \
      SAVES(ZMM) && CPUID(7, 0, EBX, AVX512_F | AVX512_BW | AVX512_DQ | AVX512_VL)) \
    X(avx512vnni, avx512, 16, EXTENSION | BYTE_DOT, "-mavx512vnni", "vpdpbusd %zmm0, %zmm0, %zmm0", \
      CPUID(7, 0, ECX, 1 << 11)) \
    X(avx512bf16, avx512vnni, 16, EXTENSION | BFLOAT16_DOT, "-mavx512bf16", "vdpbf16ps %zmm0, %zmm0, %zmm0", \
      CPUID(7, 1, EAX, 1 << 5))

#define AARCH64_SETS(X) \
    X(neon, portable, 4, 0, "", "fmla v0.4s, v0.4s, v0.4s", \
      ARM_HAS(ARM_NEON)) \
    X(neondot, neon, 4, EXTENSION | BYTE_DOT, "-march=armv8.2-a+dotprod", "sdot v0.4s, v0.16b, v0.16b", \
      ARM_HAS(ARM_DOT)) \
    X(neoni8mm, neondot, 4, EXTENSION | BYTE_DOT, "-march=armv8.2-a+dotprod+i8mm", "smmla v0.4s, v0.16b, v0.16b", \
      ARM_HAS(ARM_I8MM)) \
    X(neonbf16, neondot, 4, EXTENSION | BFLOAT16_DOT, "-march=armv8.2-a+dotprod+bf16", "bfmmla v0.4s, v0.8h, v0.8h", \
      ARM_HAS(ARM_BF16))

// clang-format on

#define INSTRUCTION_SETS(X) X(portable, portable, 4, 0, "", "", 1) X86_64_SETS(X) AARCH64_SETS(X)

#define SET_NUMBER(name, ...) SET_##name,
enum { INSTRUCTION_SETS(SET_NUMBER) SET_COUNT };
#define SET_BIT(name) (1u << SET_##name)
