// Turns codes into the A registers of a step of a prefill kernel, which has too many sums to scale after every group.
//
// So the group's scale goes into the weights, which rounds them once. The exception is a group of 128 under promotion,
// where the sums are read anyway. Settings: FP8, and PROMOTE, which is 1 if FP8 sums are moved to float32 each chunk.
// The scales are in the ranges that pycublaslt/quant/ranges.py checks.
#pragma once
#include "gemm/fragments.cuh"

constexpr bool SCALES_SUMS = PROMOTE && GROUP == CHUNK;
constexpr bool SCALES_WEIGHTS = GROUP && !SCALES_SUMS;
static_assert(!FP8 || FP16, "weights pass through float16 on their way to E4M3");

// The bfloat16 with bits b <= 255 is b * 2^-133, so a masked code is a number already, and one FMA gives
// (code - 8) * scale. The slope would overflow without a factor of 2^-8.
constexpr bool ONE_FMA = SCALES_WEIGHTS && Code::IS_INTEGER && CODE_BITS == 4 && !FP16 &&
                         same<SCALE_T, __nv_bfloat16> && !ZERO_POINTS && !FACTORS;
// Rounding a wider scale to bfloat16 would double the error, so it is applied in two parts.
constexpr bool TWO_PARTS = !FP16 && (same<SCALE_T, float> || same<SCALE_T, __half>);
// Float16 has too short a range for the group's scale alone, so the row's factor goes in too; for E4M3, over its unit.
constexpr bool INCLUDES_FACTOR = SCALES_WEIGHTS && FP16;

// How many times too small the tensor cores see the weights.
constexpr float WEIGHT_GAIN = ONE_FMA ? 0x1p8f : INCLUDES_FACTOR ? 1 : !FP8 ? Code::GAIN : Code::E4M3_GAIN;
constexpr float GAIN_IN_SCALE = INCLUDES_FACTOR ? Code::GAIN / (1 << Code::GAIN_BEFORE_SCALE) : 1;

DEVICE u32 mul_pair(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 900
  asm("mul.rn." PTX_HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return fma_pair(a, b, SIGNS);  // bfloat16 has no multiplication there
#endif
}

// One half of a pair, twice. It costs nothing, as it becomes an operand's selector.
DEVICE u32 both(u32 pair, bool upper) {
  if (upper) asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(pair));
  else asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(pair));
  return pair;
}

DEVICE u32 to_pair(float2 values) {
  u32 pair;
  asm("cvt.rn." PTX_HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values.y), "f"(values.x));
  return pair;
}

DEVICE u32 to_e4m3(u32 first_pair, u32 second_pair) {
  u32 bytes;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f16x2 l, %1; cvt.rn.satfinite.e4m3x2.f16x2 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(bytes)
      : "r"(first_pair), "r"(second_pair));
  return bytes;
}

// One group's scales and zero points, for a lane's rows r and r + 8: `half` is 0 or 1. A slice is 16 columns.
struct Group {
  u32 slopes, offsets;  // pairs, with a half for each row; with TWO_PARTS, the scales' leading and trailing bits
  u32 zeros[2];

  DEVICE void load(const u8* scales, const u8* zero_points, float2 row_factors) {
    const u32 two_zeros = ZERO_POINTS ? *reinterpret_cast<const u16*>(zero_points) : Code::FIXED_ZERO * 0x101;
    UNROLL
    for (u32 half = 0; half < 2; ++half)
      zeros[half] =
          FP8 && !SCALES_WEIGHTS ? __byte_perm(two_zeros, 0, half * 0x1111) : Code::minus_zero(two_zeros, half);
    if (!SCALES_WEIGHTS) return;
    if (ONE_FMA) {
      const u32 pair = *reinterpret_cast<const u32*>(scales);
      slopes =
          mul_pair(pair, power_pair(125) & 0xffff | power_pair(121) << 16);  // an upper nibble reads 16 times its code
      offsets = mul_pair(pair, SIGNS | power_pair(-5));
      return;
    }
    float2 wide = scale_pair(scales);
    if (INCLUDES_FACTOR) wide = {wide.x * row_factors.x, wide.y * row_factors.y};
    if (GAIN_IN_SCALE != 1) wide = {wide.x * GAIN_IN_SCALE, wide.y * GAIN_IN_SCALE};
    slopes = to_pair(wide);
    if (TWO_PARTS)
      offsets = to_pair({wide.x - __uint_as_float(slopes << 16), wide.y - __uint_as_float(slopes & 0xffff0000)});
  }

  // Register i of a slice in 16 bits, from its word of 4-bit codes, or from that row's word of 8-bit ones.
  DEVICE u32 pair(u32 word, u32 i) const {
    const u32 half = i % 2;
    if (ONE_FMA) return fma_pair(word >> i / 2 * 8 & 0x000f000f << 4 * half, both(slopes, half), both(offsets, half));
    u32 exact = Code::pair(word, i, zeros[half]);
    if (!SCALES_WEIGHTS) return exact;
    if (Code::GAIN_BEFORE_SCALE) exact = mul_pair(exact, power_pair(Code::GAIN_BEFORE_SCALE));
    return TWO_PARTS ? fma_pair(exact, both(slopes, half), mul_pair(exact, both(offsets, half)))
                     : mul_pair(exact, both(slopes, half));
  }

  // One row's four codes of a slice in E4M3, in the interleaved order.
  DEVICE u32 quad(u32 word, u32 half) const {
    if (SCALES_WEIGHTS) {
      const u32 regrouped = __byte_perm(word, 0, 0x3120);  // so that each pair has the two codes that become neighbours
      return to_e4m3(pair(regrouped, half), pair(regrouped, half + 2));
    }
    return Code::e4m3(word, half, zeros[half]);
  }
};
