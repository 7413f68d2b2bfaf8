// The arithmetic of an RMS norm: x * rsqrt(mean(x^2) + eps) * (offset + gain).
#pragma once
#include "common/numbers.cuh"

struct NormOptions {
  double eps, offset;
};

// A row's rsqrt(mean(x^2) + eps), as a product of two numbers, since it may lie outside the range of Real.
template <class Real> struct RowFactor {
  static constexpr bool WIDE = same<Real, double>;
  static constexpr Real LEAST_MEAN = WIDE ? 0x1p-900 : 0x1p-80, LARGEST_MEAN = WIDE ? 0x1p900 : 0x1p100;
  static constexpr Real SHRINK = WIDE ? 0x1p-560 : 0x1p-80, GROW = WIDE ? 0x1p600 : 0x1p90;
  Real power_of_two = 1, rest;

  // A whole warp calls this with the row's sum of squares. If that overflowed, or lost digits to underflow, the warp
  // sums the row again by itself: `element(i)` is the row's i-th.
  template <class Element> DEVICE RowFactor(Real squares, u32 length, double eps, Element element) {
    Real mean = squares / length + Real(eps);
    if (!(mean >= LEAST_MEAN && mean <= LARGEST_MEAN)) {
      power_of_two = mean > 1 ? SHRINK : GROW;
      squares = 0;
      NO_UNROLL
      for (u32 i = threadIdx.x % 32; i < length; i += 32) {
        const Real scaled = element(i) * power_of_two;
        squares += scaled * scaled;
      }
      mean = warp_sum(squares) / length + Real(eps * power_of_two * power_of_two);
    }
    rest = rsqrt(mean);
  }

  DEVICE Real normed(Real x, Real gain, Real offset) const { return x * power_of_two * rest * (offset + gain); }
};
