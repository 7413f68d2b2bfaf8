// Turns codes into pairs of 16-bit floats for the tensor cores: exact, unscaled, and FRAGMENT_GAIN times too small.
// Setting: FP16 is 1 for float16, and 0 for bfloat16.
#pragma once
#include "packed_weight.cuh"

#if FP16
#define PTX_HALF "f16"
#else
#define PTX_HALF "bf16"
#endif

constexpr u32 SIGNS = 0x80008000;
DEVICE constexpr u32 power_pair(int exponent) { return (FP16 ? (exponent + 15) << 10 : (exponent + 127) << 7) * 0x10001u; }

// An integer OR-ed into the mantissa of 1024 (float16) or 128 (bfloat16) is added exactly. Eight bits do not fit the
// latter, but by themselves they read as a multiple of 2^-133, which one multiplication brings into range.
constexpr bool AS_SUBNORMAL = CODE == INT8 && !FP16;
constexpr u32 MAGIC = AS_SUBNORMAL ? 0 : power_pair(FP16 ? 10 : 7);
constexpr u32 INTEGER_FACTOR = power_pair(AS_SUBNORMAL ? 126 : 0);
// Floats are moved to the wider type's lowest exponents. Float16 leaves them there, as its products cannot underflow.
constexpr u32 REBIAS = power_pair(FP16 ? 0 : CODE == FP8_E4M3 ? 120 : 126);
constexpr float FRAGMENT_GAIN = AS_SUBNORMAL ? 0x1p7f : INTEGER_CODES || !FP16 ? 1 : CODE == FP8_E4M3 ? 0x1p8f : 0x1p14f;

DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  asm("fma.rn." PTX_HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (a & MASK) | b, in one instruction.
template <u32 MASK> DEVICE u32 insert(u32 a, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "n"(MASK), "r"(b));
  return a;
}

// The addend that takes off the zero point in byte `which` of `zeros`.
DEVICE u32 minus_zero_pair(u32 zeros, u32 which) {
  if (!ZERO_POINTS) return SIGNS | (AS_SUBNORMAL ? power_pair(0) : MAGIC | FIXED_ZERO * 0x10001u);
  const u32 pair = __byte_perm(zeros, MAGIC | SIGNS, which ? 0x5151 : 0x5050);
  return AS_SUBNORMAL ? fma_pair(pair, INTEGER_FACTOR, SIGNS) : pair;
}

DEVICE u32 rebiased(u32 pair) { return FP16 ? pair : fma_pair(pair, REBIAS, SIGNS); }

// Register i of a step, from its word of 4-bit codes.
DEVICE u32 nibble_pair(u32 word, u32 i, u32 minus_zero) {
  if (INTEGER_CODES) return fma_pair(insert<0x000f000f>(word >> 4 * i, MAGIC), INTEGER_FACTOR, minus_zero);
  constexpr u32 AT = FP16 ? 9 : 6;
  const u32 fields = 4 * i <= AT ? word << (AT - 4 * i) : word >> (4 * i - AT);
  return rebiased(insert<0x00070007 << AT>(fields, word << (12 - 4 * i) & SIGNS));
}

// The two of a word's 8-bit codes that lie in the lower or upper 8 columns of a step.
DEVICE u32 byte_pair(u32 word, bool upper, u32 minus_zero) {
  if (INTEGER_CODES) return fma_pair(__byte_perm(word, MAGIC, upper ? 0x5351 : 0x5250), INTEGER_FACTOR, minus_zero);
  constexpr u32 AT = FP16 ? 7 : 4;
  u32 extended;  // each byte with its sign above it
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(upper ? 0xb391 : 0xa280));
  return rebiased(extended << AT & (SIGNS | 0x007f007f << AT));
}

DEVICE void load_matrices(u32* words, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

// The scales of rows r and r + 8.
DEVICE float2 scale_pair(const u8* from) {
  struct alignas(2 * sizeof(SCALE_T)) Pair { SCALE_T first, second; };
  if constexpr (same<SCALE_T, __nv_bfloat16>) {
    const u32 bits = *reinterpret_cast<const u32*>(from);
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
  } else if constexpr (same<SCALE_T, __half>) {
    return __half22float2(*reinterpret_cast<const __half2*>(from));
  } else {
    const Pair pair = *reinterpret_cast<const Pair*>(from);
    return {float(pair.first), float(pair.second)};
  }
}
