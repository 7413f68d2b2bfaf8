// Loads and stores of runs, in arrays of any layout.
// Settings: BYTEWISE is 1 if some element is not aligned to its own size, and VECTORIZED if every run is a `Vector`.
#pragma once
#include "common/vector.cuh"

#ifndef VECTORIZED
#define VECTORIZED 0
#endif

template <class T> DEVICE T read_element(const char* from) {
  if (!BYTEWISE) return *reinterpret_cast<const T*>(from);
  T element;
  memcpy(&element, from, sizeof(T));
  return element;
}

// Not inlined: ptxas 12.9 and 13.0 can take the low byte of a fresh BF16 by converting its value to an integer.
template <int SIZE> __device__ __noinline__ void write_bytes(char* to, u64 bits) {
  UNROLL
  for (int i = 0; i < SIZE; ++i) to[i] = char(bits >> 8 * i);
}

template <class T> DEVICE void write_element(char* to, T element) {
  if constexpr (BYTEWISE && sizeof(T) > 1) {
    u64 bits = 0;
    memcpy(&bits, &element, sizeof(T));
    write_bytes<sizeof(T)>(to, bits);
  } else {
    *reinterpret_cast<T*>(to) = element;
  }
}

// COUNT runs of one array. Only the first `length` elements of each exist; the others read as zero.
template <class T, int COUNT> struct Runs {
  char* start[COUNT];
  int length[COUNT];
  i64 step;  // bytes between a run's elements
  bool vectorizable;

  DEVICE bool vectorized() const {
    bool whole = vectorizable;
    UNROLL
    for (int r = 0; r < COUNT; ++r) whole &= length[r] % RUN == 0;
    return VECTORIZED || whole;
  }

  // All loads are issued before the first is used, so that enough bytes are in flight.
  template <class Real> DEVICE void load(Real (&values)[COUNT][RUN]) const {
    if (vectorized()) {
      Vector<T> runs[COUNT] = {};
      UNROLL
      for (int r = 0; r < COUNT; ++r)
        if (length[r]) runs[r].read(start[r]);
      UNROLL
      for (int r = 0; r < COUNT; ++r) runs[r].unpack(values[r]);
      return;
    }
    T elements[COUNT][RUN];
    UNROLL
    for (int r = 0; r < COUNT; ++r) {
      UNROLL
      for (int i = 0; i < RUN; ++i) elements[r][i] = i < length[r] ? read_element<T>(start[r] + i * step) : T{};
    }
    UNROLL
    for (int r = 0; r < COUNT; ++r) {
      UNROLL
      for (int i = 0; i < RUN; ++i) values[r][i] = widen<Real>(elements[r][i]);
    }
  }

  template <class Real> DEVICE void store(const Real (&values)[COUNT][RUN]) const {
    UNROLL
    for (int r = 0; r < COUNT; ++r) {
      if (!length[r]) continue;
      Vector<T> run;
      run.pack(values[r]);
      if (VECTORIZED || (vectorizable && length[r] == RUN)) {
        run.write(start[r]);
        continue;
      }
      T elements[RUN];
      memcpy(elements, run.words, sizeof(elements));
      UNROLL
      for (int i = 0; i < RUN; ++i)
        if (i < length[r]) write_element(start[r] + i * step, elements[i]);
    }
  }
};

// A strided matrix, as the host describes it in bytes.
struct Matrix {
  i64 batch, row, column, vectorizable, rows, columns;

  // The run from (row, column) becomes the r-th of `runs`. It is empty outside the matrix, or if not `wanted`.
  template <class T, int COUNT>
  DEVICE void aim(Runs<T, COUNT>& runs, int r, char* base, i64 at_row, i64 at_column, bool wanted = true) const {
    runs.step = column;
    runs.vectorizable = vectorizable;
    runs.start[r] = base + at_row * row + at_column * column;
    runs.length[r] = wanted && at_row < rows && at_column < columns ? min(columns - at_column, i64(RUN)) : 0;
  }
};
