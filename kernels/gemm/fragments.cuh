// Reads the tensor cores' operands, and their scales, from shared memory.
#pragma once
#include "weights/packed_weight.cuh"

DEVICE void load_matrices(u32* words, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

DEVICE void load_matrices_transposed(u32* words, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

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
