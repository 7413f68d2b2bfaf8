// Pairs of 16-bit floats in one register. Setting: FP16 is 1 for float16, and 0 for bfloat16.
#pragma once
#include "common/numbers.cuh"

#if FP16
#define PTX_HALF "f16"
#else
#define PTX_HALF "bf16"
#endif

constexpr u32 SIGNS = 0x80008000;
DEVICE constexpr u32 power_pair(int exponent) {
  return (FP16 ? (exponent + 15) << 10 : (exponent + 127) << 7) * 0x10001u;
}

DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  asm("fma.rn." PTX_HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (a & MASK) | b, in one instruction.
template <u32 MASK> DEVICE u32 insert(u32 a, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "n"(MASK), "r"(b));
  return a;
}

// For a narrower float whose fields were moved to the lowest exponents. Float16 leaves it there, as its products cannot
// underflow.
template <int BIAS> DEVICE u32 rebiased(u32 pair) {
  return FP16 ? pair : fma_pair(pair, power_pair(FP16 ? 0 : 127 - BIAS), SIGNS);
}
