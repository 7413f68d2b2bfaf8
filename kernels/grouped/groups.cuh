// What the kernels of a grouped product share. Its rows are sorted by group, and each group has a weight of its own.
//
// Settings: a type for each operand of the epilogue (Absent leaves it out), REAL, those of gating.cuh, and PAIRED,
// which is 1 if columns c and c + 8 of each 16 are a gate and its up projection.
#pragma once
#include "common/gating.cuh"
#include "common/indices.cuh"
#include "common/runs.cuh"

// As in pycublaslt/routes/grouped/launching.py. A bias has a row for each group. If PAIRED, the first is the gate's.
enum Role { X, WEIGHT, OFFSETS, SOURCES, BIAS, UP_BIAS, GATE, PREACTIVATION, OUT, SECTIONS, ROLES = SECTIONS + 4 };
// Of the first quantized weight. The last is its column order or the inverse, as a kernel says.
enum Section { SCALE_SECTION, ZERO_SECTION, FACTOR_SECTION, COLUMN_SECTION };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 m, n, k;
  i64 weight_step;              // bytes from one group's weight to the next
  i64 row_tiles, column_tiles;  // the former is an upper bound
  Matrix matrix[ROLES];
};

DEVICE u32 group_count(const Arguments& args) { return args.matrix[OFFSETS].rows; }

template <class T> DEVICE const T* section_of(const Arguments& args, Section section, u32 group) {
  return reinterpret_cast<const T*>(args.base[SECTIONS + section] + group * args.weight_step);
}

// The row of x that a sorted row stands for.
DEVICE u32 source_of(const Arguments& args, u32 row) {
  return args.base[SOURCES] ? reinterpret_cast<const u32*>(args.base[SOURCES])[row] : row;
}

// Some rows of one group. The rows past the last offset count as one more group.
struct Tile {
  u32 group, row, rows;
};

template <class Combine> DEVICE u32 warp_scan(u32 value, Combine combine) {
  UNROLL
  for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(value, earlier);
  }
  return value;
}

// For a whole warp. Each group is cut into tiles of ROWS; past the last of all, a tile has no rows.
// A group ends at the largest offset so far, within 0 and M, so no offset can lead outside an array.
template <u32 ROWS> DEVICE Tile find_tile(const Arguments& args, u32 index) {
  const Matrix& offsets = args.matrix[OFFSETS];
  const u32 lane = threadIdx.x % 32, groups = group_count(args);
  for (u32 first = 0, start = 0; first <= groups; first += 32) {
    const u32 group = first + lane;
    const i64 offset = group < groups ? read_index(args.base[OFFSETS] + group * offsets.row, offsets.columns) : args.m;
    const u32 end = warp_scan(min(max(offset, i64(start)), args.m), [](u32 a, u32 b) { return max(a, b); });
    const u32 end_before = __shfl_up_sync(~0u, end, 1), begin = lane ? end_before : start;
    const u32 tiles = (end - begin + ROWS - 1) / ROWS, so_far = warp_scan(tiles, [](u32 a, u32 b) { return a + b; });
    if (const u32 reaching = __ballot_sync(~0u, so_far > index)) {
      const u32 owner = __ffs(reaching) - 1, row = begin + (index + tiles - so_far) * ROWS;
      return {first + owner, __shfl_sync(~0u, row, owner), __shfl_sync(~0u, min(end - row, ROWS), owner)};
    }
    index -= __shfl_sync(~0u, so_far, 31);
    start = __shfl_sync(~0u, end, 31);
  }
  return {};
}

// The block's row tile and column tile. Blocks go down a band of row tiles, then across it, so that a group's tiles
// read its weight at the same time while their rows stay in L2.
DEVICE uint2 place_of_block(const Arguments& args) {
  constexpr u32 BAND = 16;
  const u32 band_blocks = BAND * args.column_tiles, band = blockIdx.x / band_blocks, inside = blockIdx.x % band_blocks;
  const u32 height = min(BAND, u32(args.row_tiles) - band * BAND);
  return {band * BAND + inside % height, inside / height};
}

DEVICE char* element_at(const Arguments& args, Role role, u32 row, u32 column) {
  return args.base[role] + row * args.matrix[role].row + column * args.matrix[role].column;
}

template <class T> DEVICE REAL load(const Arguments& args, Role role, u32 row, u32 column) {
  if constexpr (present<T>) return widen<REAL>(read_element<T>(element_at(args, role, row, column)));
  else return 0;
}

template <class T> DEVICE void store(const Arguments& args, Role role, u32 row, u32 column, REAL value) {
  if constexpr (present<T>) write_element(element_at(args, role, row, column), round_to<T>(value));
}

// Takes the sums of one row in `column` and `column + 8` through the epilogue. Past the last group, it writes zeros.
DEVICE void finish(const Arguments& args, u32 group, u32 row, u32 column, const REAL (&sums)[2]) {
  const bool has_group = group < group_count(args);
  const u32 paired_column = column / 16 * 8 + column % 8;
  REAL z[2] = {};
  UNROLL
  for (u32 half = 0; half < 2; ++half) {
    const u32 own = column + 8 * half;
    if (own >= args.n) return;
    if (has_group) {
      const REAL bias = PAIRED && half ? load<UP_BIAS_T>(args, UP_BIAS, group, paired_column)
                                       : load<BIAS_T>(args, BIAS, group, PAIRED ? paired_column : own);
      z[half] = sums[half] * REAL(args.alpha) + bias;
    }
    store<PREACTIVATION_T>(args, PREACTIVATION, row, own, z[half]);
    if (PAIRED && !half) continue;
    const Gating<REAL> halves(PAIRED ? z[0] : load<GATE_T>(args, GATE, row, own), z[half]);
    const REAL result = PAIRED || present<GATE_T> ? halves.activated * halves.up : activate(ACTIVATION, z[half]);
    store<OUT_T>(args, OUT, row, PAIRED ? paired_column : own, has_group ? result : 0);
  }
}
