// Cuts each group's rows into tiles. A group ends at the largest offset so far, within 0 and M, so no offset can lead
// outside an array.
#pragma once
#include "grouped/groups.cuh"

template <class Combine> DEVICE u32 warp_scan(u32 value, Combine combine) {
  UNROLL
  for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(value, earlier);
  }
  return value;
}

constexpr u32 EACH = 8;  // neighbouring groups for each lane of a warp, so that few loads wait for each other

struct Offsets {
  // For a whole warp. It takes the first row of the warp's groups in `bounds[0]`, and gives the bounds of the lane's.
  DEVICE void find_bounds(const Arguments& args, u32 first, u32 (&bounds)[EACH + 1]) const {
    const Matrix& offsets = args.matrix[OFFSETS];
    i64 given[EACH];
    UNROLL
    for (u32 i = 0; i < EACH; ++i)
      given[i] =
          first + i < args.groups ? read_index(element_at(args, OFFSETS, first + i, 0), offsets.columns) : args.m;
    UNROLL
    for (u32 i = 0; i < EACH; ++i) bounds[i + 1] = min(max(given[i], i64(bounds[i])), args.m);
    const u32 end = warp_scan(bounds[EACH], [](u32 a, u32 b) { return max(a, b); });
    if (const u32 start = __shfl_up_sync(~0u, end, 1); threadIdx.x % 32) bounds[0] = start;
    UNROLL
    for (u32 i = 0; i < EACH; ++i) bounds[i + 1] = max(bounds[i + 1], bounds[0]);
  }
};

// A warp's walk over the groups, in rounds. The rows past the last offset count as one more group, and any after that
// are empty.
template <u32 ROWS> struct GroupWalk {
  u32 next = 0, rows = 0, tiles = 0;  // the next round's first group, and what lies before it

  // `visit` takes a group, its first row, its end, and the tiles before it and up to its end.
  template <class Visit, class Groups = Offsets>
  DEVICE void round(const Arguments& args, Visit visit, Groups groups = {}) {
    const u32 first = next + threadIdx.x % 32 * EACH;
    u32 bounds[EACH + 1] = {rows}, own_tiles = 0;
    groups.find_bounds(args, first, bounds);
    UNROLL
    for (u32 i = 0; i < EACH; ++i) own_tiles += (bounds[i + 1] - bounds[i] + ROWS - 1) / ROWS;
    u32 so_far = tiles + warp_scan(own_tiles, [](u32 a, u32 b) { return a + b; }) - own_tiles;
    UNROLL
    for (u32 i = 0; i < EACH; ++i) {
      const u32 before = so_far;
      so_far += (bounds[i + 1] - bounds[i] + ROWS - 1) / ROWS;
      visit(first + i, bounds[i], bounds[i + 1], before, so_far);
    }
    next += 32 * EACH, rows = __shfl_sync(~0u, bounds[EACH], 31), tiles = __shfl_sync(~0u, so_far, 31);
  }
};

// Some rows of one group.
struct Tile {
  u32 group, row, rows;
  u32 skipped;  // the group's rows before these
};

// For a whole warp. Past the last tile of all, one has no rows.
template <u32 ROWS, class Groups = Offsets>
DEVICE Tile find_tile(const Arguments& args, u32 index, Groups groups = {}) {
  GroupWalk<ROWS> walk;
  Tile found = {};
  while (walk.tiles <= index && walk.rows < args.m)
    walk.round(
        args,
        [&](u32 group, u32 begin, u32 end, u32 before, u32 after) {
          const u32 row = begin + (index - before) * ROWS;
          if (before <= index && index < after) found = {group, row, min(end - row, ROWS), row - begin};
        },
        groups);
  const u32 owner = __ffs(__ballot_sync(~0u, found.rows)) - 1;
  return {__shfl_sync(~0u, found.group, owner), __shfl_sync(~0u, found.row, owner), __shfl_sync(~0u, found.rows, owner),
          __shfl_sync(~0u, found.skipped, owner)};
}

// The block's row tile and column tile. Blocks go down a band of row tiles, then across it, so that a group's tiles
// read its weight at the same time while their rows stay in L2.
DEVICE uint2 place_of_block(const Arguments& args) {
  constexpr u32 ROW_BAND = 16;
  const u32 band_blocks = ROW_BAND * args.column_tiles, band = blockIdx.x / band_blocks,
            inside = blockIdx.x % band_blocks;
  const u32 height = min(ROW_BAND, u32(args.row_tiles) - band * ROW_BAND);
  return {band * ROW_BAND + inside % height, inside / height};
}
