// out[g] = a[rows].T @ b[rows], over the rows of group g: the gradient of a grouped GEMM's weights.
//
// SOURCES, if given, names the row of b that each sorted row stands for. With ACCUMULATE the result is added to out.
// Further settings: REAL and OUT_T.
#pragma once
#include "common/indices.cuh"
#include "common/runs.cuh"
#include "ptx/pdl.cuh"

enum Role { A, B, OFFSETS, SOURCES, OUT, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 rows, tiles_across, tiles_in_group, tiles;
  Matrix matrix[ROLES];
};

// A group's rows. It only moves forwards, and clamps an offset that falls or passes the last row.
struct Group {
  int index = -1, start = 0, end = 0;

  DEVICE void move_to(const Arguments& args, int wanted) {
    const Matrix& offsets = args.matrix[OFFSETS];
    while (index < wanted) {
      start = end;
      end = max(i64(start), min(read_index(args.base[OFFSETS] + ++index * offsets.row, offsets.columns), args.rows));
    }
  }
};

DEVICE const int* sources_of(const Arguments& args) { return reinterpret_cast<const int*>(args.base[SOURCES]); }
DEVICE int row_of_b(const Arguments& args, int row) { return sources_of(args) ? __ldg(sources_of(args) + row) : row; }

DEVICE char* result_at(const Arguments& args, int group, int row, int column) {
  const Matrix& out = args.matrix[OUT];
  return args.base[OUT] + group * out.batch + row * out.row + column * out.column;
}

DEVICE void store_result(const Arguments& args, int group, int row, int column, REAL value) {
  if (row >= args.matrix[OUT].rows || column >= args.matrix[OUT].columns) return;
  char* const to = result_at(args, group, row, column);
  write_element(to, round_to<OUT_T>(ACCUMULATE ? value + widen<REAL>(read_element<OUT_T>(to)) : value));
}
