// What all kernels share that quantize activations. Setting: LARGEST_CODE.
#pragma once
#include "common/runs.cuh"

// Never zero, so that its reciprocal is finite. A NaN is kept, and spoils only what this scale covers.
DEVICE float scale_for(float largest, int largest_code = LARGEST_CODE) {
  constexpr float LEAST = 0x1p-126f;
  const float scale = largest / float(largest_code);
  return scale < LEAST ? LEAST : scale;
}

// Writes a run in the order of a quantized weight's 8-bit codes. Two neighbouring threads hold the halves of 16
// columns.
template <class Code, class Real> DEVICE void write_interleaved(char* to, int length, const Real* values) {
  Vector<Code> own;
  own.pack(values);
  const bool upper = threadIdx.x % 2;
  const u32 other = __shfl_xor_sync(~0u, upper ? own.words[0] : own.words[1], 1);
  const u32 low = upper ? other : own.words[0], high = upper ? own.words[1] : other;
  if (length > 0) *reinterpret_cast<uint2*>(to) = {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
}
