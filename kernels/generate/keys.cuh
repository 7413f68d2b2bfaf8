// Unsigned integers that sort as floats do, so that integer reductions can find the largest values.
#pragma once
#include "common/numbers.cuh"

// NaN sorts above everything, as in torch. Both zeros have the same key, and no value has the key 0.
DEVICE u32 key_of(float value) {
  const u32 bits = __float_as_uint(__fadd_rn(value, 0.0f));
  return value != value ? ~0u : bits ^ (int(bits) >> 31 | 1u << 31);
}

DEVICE float value_of(u32 key) { return __uint_as_float(key ^ (int(~key) >> 31 | 1u << 31)); }

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }
