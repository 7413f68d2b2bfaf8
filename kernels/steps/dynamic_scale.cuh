// What the dynamic quantizers share. Settings: SOURCE_T, CODES_T, and LARGEST_CODE.
#pragma once
#include "steps/row_codes.cuh"

// Values wait in registers in their own type, which halves what a thread needs for each byte in flight.
using Raw = Vector<SOURCE_T>;

DEVICE Raw read_run(char* from, i64 step, int length) {
  Raw raw = {};
  if (!VECTORIZED) {
    float values[1][RUN];
    Runs<SOURCE_T, 1>{{from}, {max(0, min(length, RUN))}, step, false}.load(values);
    raw.pack(values[0]);
  } else if (length > 0) {
    raw.read(from);
  }
  return raw;
}

DEVICE void write_run(char* to, int length, const float (&values)[1][RUN]) {
  Runs<CODES_T, 1>{{to}, {max(0, min(length, RUN))}, 1, false}.store(values);
}

// Keeps the larger magnitude in each element of a word, as bits.
DEVICE u32 larger(u32 largest, u32 word) {
  return sizeof(SOURCE_T) == 2 ? __vmaxu2(largest, word & 0x7fff7fff) : max(largest, word & 0x7fffffff);
}

// From the bits that `larger` gives.
DEVICE float scale_for(u32 largest_bits, int largest_code = LARGEST_CODE) {
  SOURCE_T largest;
  memcpy(&largest, &largest_bits, sizeof(largest));
  return scale_for(float(largest), largest_code);
}

DEVICE float* scale_address(char* base, const Matrix& scales, i64 batch, i64 row, i64 column) {
  return reinterpret_cast<float*>(base + batch * scales.batch + row * scales.row + column * scales.column);
}
