// Reads the scales of the tensor cores' operands from shared memory.
#pragma once
#include "ptx/mma.cuh"
#include "weights/packed_weight.cuh"

// The scales of rows r and r + 8.
DEVICE float2 scale_pair(const u8* from) {
  struct alignas(2 * sizeof(SCALE_T)) Pair {
    SCALE_T first, second;
  };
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
