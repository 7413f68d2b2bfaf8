// What the kernels of a grouped product share. Its rows are sorted by group, and each group has a weight of its own.
//
// FINAL_OFFSETS is 1 if the offsets and the weights may be read before the previous kernel has finished.
#pragma once
#include "common/indices.cuh"
#include "gemm/epilogue.cuh"

// As in pycublaslt/routes/grouped/launching.py.
enum Role { X, WEIGHT, UP_WEIGHT, OFFSETS, SOURCES, IDS, SHARES, A_SCALE, PLACES, SECTIONS, ROLES = SECTIONS + 5 };
// Of the first quantized weight. The last is its column order or the inverse, as a kernel says.
enum Section { SCALE_SECTION, ZERO_SECTION, FACTOR_SECTION, UNIT_SECTION, COLUMN_SECTION };

struct Arguments {
  char* base[ROLES];
  EpiloguePointers pointers;
  double alpha, beta;
  i64 m, n, k, groups;
  i64 weight_step;              // bytes from one group's weight to the next
  i64 row_tiles, column_tiles;  // the former is an upper bound
  i64 shares_type;
  EpilogueSteps steps;
  Matrix matrix[ROLES];

  DEVICE Epilogue epilogue() const { return {pointers, steps, u32(n)}; }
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

template <bool HAS_FACTORS>
DEVICE Column column_of_group(const Arguments& args, u32 group, u32 column, u32 half,
                              Section factors = FACTOR_SECTION) {
  return args.epilogue().column<HAS_FACTORS>(section_of<float>(args, factors, group), group, column, half);
}

// The results of a row that has no group are zeros. This stores those of `column` and `column + 8`.
DEVICE void store_zeros(const Arguments& args, u32 row, u32 column) {
  UNROLL
  for (u32 own = column; own != column + 16; own += 8) {
    if (own >= args.n) return;
    args.epilogue().store<SECOND_T>(SECOND_RESULT, row, own, 0);
    if (!GATED || own == column) args.epilogue().store<OUT_T>(OUT, row, result_column(own), 0);
  }
}

// Stores the results of up to two rows in `column` and `column + 8`, from their z by half and row.
DEVICE void finish(const Arguments& args, bool has_group, u32 row, u32 end_row, u32 column, const REAL (&z)[2][2]) {
  if (has_group)
    return Quad<2>(args.epilogue(), row, end_row, column).store(args.epilogue(), ACTIVATION, row, end_row, column, z);
  NO_UNROLL
  for (u32 own = row; own < min(row + 2, end_row); ++own) store_zeros(args, own, column);
}
