// The caller's ids and offsets.
#pragma once
#include "common/numbers.cuh"

// An integer of one or two 32-bit words, which is aligned to one.
DEVICE i64 read_index(const char* from, i64 words) {
  const int* word = reinterpret_cast<const int*>(from);
  return words == 2 ? i64(u64(u32(word[1])) << 32 | u32(word[0])) : i64(word[0]);
}
