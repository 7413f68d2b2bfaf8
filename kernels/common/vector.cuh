// A run: the RUN elements of one row that a thread handles together.
#pragma once
#include "common/numbers.cuh"

constexpr int RUN = 8;

// A run as one vectorized access moves it: contiguous, and aligned to its size, or to 16 bytes if that is less.
template <class T> struct alignas(sizeof(T) == 1 ? 8 : 16) Vector {
  static constexpr int WORDS = sizeof(T) * RUN / 4;
  u32 words[WORDS];

  DEVICE void read(const char* from) {
    if constexpr (WORDS == 2) *reinterpret_cast<uint2*>(words) = *reinterpret_cast<const uint2*>(from);
    UNROLL
    for (int i = 0; i < WORDS / 4; ++i) reinterpret_cast<uint4*>(words)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
  DEVICE void write(char* to) const {
    if constexpr (WORDS == 2) *reinterpret_cast<uint2*>(to) = *reinterpret_cast<const uint2*>(words);
    UNROLL
    for (int i = 0; i < WORDS / 4; ++i) reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(words)[i];
  }
  template <class Real> DEVICE void unpack(Real* values) const {
    T elements[RUN];
    memcpy(elements, words, sizeof(words));
    UNROLL
    for (int i = 0; i < RUN; ++i) values[i] = widen<Real>(elements[i]);
  }
  template <class Real> DEVICE void pack(const Real* values) {
    T elements[RUN];
    UNROLL
    for (int i = 0; i < RUN; i += 2) round_pair(elements + i, values[i], values[i + 1]);
    memcpy(words, elements, sizeof(words));
  }
};
