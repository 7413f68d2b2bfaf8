// What the two dynamic quantizers share. Settings: SOURCE_T, CODES_T, and LARGEST_CODE.
#pragma once
#include "runs.cuh"

enum Role { SOURCE, CODES, SCALES, ROLES };

// Never zero, so that its reciprocal is finite. A NaN is kept, and spoils only what this scale covers.
DEVICE float scale_for(u32 largest_bits) {
  constexpr float LEAST = 0x1p-126f;
  const float scale = __uint_as_float(largest_bits) / LARGEST_CODE;
  return scale < LEAST ? LEAST : scale;
}

DEVICE float* scale_address(char* base, const Matrix& scales, i64 batch, i64 row, i64 column) {
  return reinterpret_cast<float*>(base + batch * scales.batch + row * scales.row + column * scales.column);
}
