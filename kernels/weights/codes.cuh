// The code type. Settings: CODE_BITS, and CODE_HEADER, the stem of a file codes_*.cuh that defines `Code`.
//
// `Code` derives from `CodeDefaults`, and adds:
//   LARGEST                     the magnitude of the largest code, without a zero point
//   value(code, zero)           a code as a float
//   encode(steps, zero)         the nearest code
// and where FP16 is defined, for the tensor cores:
//   GAIN, pair(word, i, zero)   register i of a step, exact and GAIN times too small; `zero` is from `minus_zero`
//   e4m3(word, half, zeros)     one row's four codes, exact and E4M3_GAIN times too small; only if it takes FP8
#pragma once
#include "common/numbers.cuh"
#ifdef FP16
#include "common/pairs.cuh"
#endif

struct CodeDefaults {
  static constexpr u32 FIXED_ZERO = 0;
  static constexpr bool IS_INTEGER = false, IS_E4M3 = false;
  static constexpr float E4M3_GAIN = 1;
  static constexpr int GAIN_BEFORE_SCALE = 0;  // the exponent of that part of GAIN which a float16 scale could not hold
  static DEVICE bool is_finite(u32) { return true; }
  static DEVICE u32 minus_zero(u32, u32) { return 0; }
  static DEVICE u32 e4m3(u32 word, u32, u32) { return word; }
};

#define QUOTED(text) #text
// clang-format off
#define HEADER_NAMED(stem) QUOTED(weights/stem.cuh)
// clang-format on
#include HEADER_NAMED(CODE_HEADER)
