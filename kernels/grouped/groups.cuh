// What the kernels of a grouped product share. Its rows are sorted by group, and each group has a weight of its own.
//
// FINAL_OFFSETS is 1 if the offsets and the weights may be read before the previous kernel has finished.
#pragma once
#include "common/indices.cuh"
#include "common/runs.cuh"

// As in pycublaslt/routes/grouped/launching.py. A bias has a row for each group. If PAIRED, the first is the gate's.
enum Role {
  X,
  WEIGHT,
  UP_WEIGHT,
  OFFSETS,
  SOURCES,
  IDS,
  SHARES,
  BIAS,
  UP_BIAS,
  GATE,
  RESIDUAL,
  PREACTIVATION,
  OUT,
  SECTIONS,
  ROLES = SECTIONS + 4
};
// Of the first quantized weight. The last is its column order or the inverse, as a kernel says.
enum Section { SCALE_SECTION, ZERO_SECTION, FACTOR_SECTION, COLUMN_SECTION };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 m, n, k, groups;
  i64 weight_step;              // bytes from one group's weight to the next
  i64 row_tiles, column_tiles;  // the former is an upper bound
  i64 shares_type;
  Matrix matrix[ROLES];
};

template <class T> DEVICE const T* section_of(const Arguments& args, Section section, u32 group) {
  return reinterpret_cast<const T*>(args.base[SECTIONS + section] + group * args.weight_step);
}

// The row of x that a sorted row stands for.
DEVICE u32 source_of(const Arguments& args, u32 row) {
  return args.base[SOURCES] ? reinterpret_cast<const u32*>(args.base[SOURCES])[row] : row;
}

DEVICE char* element_at(const Arguments& args, Role role, u32 row, u32 column) {
  return args.base[role] + row * args.matrix[role].row + column * args.matrix[role].column;
}
