// For kernels in which a block of whole warps takes a row. Setting: REAL.
#pragma once
#include "common/runs.cuh"

constexpr int MOST_THREADS = 512, RUNS = 2;
using Values = REAL[RUNS][RUN];

// The block's row. It is taken in parts, of RUNS runs for each thread.
template <class Arguments> struct BlockRow {
  const Arguments& args;
  i64 batch, row;

  DEVICE char* start(int role) const {
    return args.base[role] + batch * args.matrix[role].batch + row * args.matrix[role].row;
  }
  template <class T> DEVICE Runs<T, RUNS> runs(int role, u32 part) const {
    Runs<T, RUNS> found;
    UNROLL
    for (int r = 0; r < RUNS; ++r) args.matrix[role].aim(found, r, start(role), 0, column(part, r));
    return found;
  }
  static DEVICE i64 column(u32 part, int r) { return i64((part * RUNS + r) * blockDim.x + threadIdx.x) * RUN; }
};

DEVICE u32 parts_of(const Matrix& matrix) {
  const u32 span = RUNS * RUN * blockDim.x;
  return (u32(matrix.columns) + span - 1) / span;
}

// Gives each lane of every warp the value of one warp, or `otherwise`. Calls that follow each other need another USE.
template <int USE = 0, class T> DEVICE T one_from_each_warp(T value, T otherwise = 0) {
  __shared__ T of_warp[MOST_THREADS / 32];
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return threadIdx.x % 32 < blockDim.x / 32 ? of_warp[threadIdx.x % 32] : otherwise;
}

template <class Work> DEVICE void each_element(Work work) {
  UNROLL
  for (int r = 0; r < RUNS; ++r) {
    UNROLL
    for (int i = 0; i < RUN; ++i) work(r, i);
  }
}
