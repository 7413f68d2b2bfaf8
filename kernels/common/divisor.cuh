// A divisor that the host has prepared. Dividing by a run-time value takes a warp some 200 clocks, and this a tenth.
#pragma once
#include "common/numbers.cuh"

struct Divisor {
  u64 value, inverse;  // the latter is 2^63 / value, rounded up, which is exact for a value below 2^31

  DEVICE u32 quotient(u32 dividend) const { return __umul64hi(2 * u64(dividend), inverse); }
  DEVICE u32 remainder(u32 dividend) const { return dividend - quotient(dividend) * u32(value); }
};
