// How the grouped prefill kernels divide their work. Each block keeps a table of the groups, which follows its other
// SHARED_BYTES of shared memory, and takes one tile after another.
//
// A tile is up to TILE_M rows of one group by some strips of its weight. A group's rows are shared evenly among its
// tiles, in steps of ROW_STEP, and a tile multiplies only the steps that it has.
#pragma once
#include "common/shared_memory.cuh"
#include "grouped/tiles.cuh"
#include "weights/packed_weight.cuh"

constexpr u32 BAND = 8;  // row tiles

static_assert(TILE_M % ROW_STEP == 0, "a tile has whole steps");

// What lies before a group. There is one more entry than there are groups.
struct alignas(8) Before {
  u32 rows, row_tiles;
};

DEVICE Before& before(u32 group) { return shared_at<Before>(SHARED_BYTES + group * sizeof(Before)); }

// For one warp.
DEVICE void fill_table(const Arguments& args) {
  for (GroupWalk<TILE_M> walk; walk.next < args.groups;)
    walk.round(args, [&](u32 group, u32, u32 end, u32, u32 row_tiles) {
      if (group == 0) before(0) = {};
      if (group < args.groups) before(group + 1) = {end, row_tiles};
    });
}

// Every warp walks its block's tiles in the same order: group by group, down a band of row tiles, then across it.
template <u32 STRIPS> struct GroupedWork {
  u32 index = blockIdx.x - gridDim.x, group = 0;
  u32 row, rows, strip;

  DEVICE bool advance(const Arguments& args) {
    const u32 column_tiles = args.column_tiles, groups = args.groups;
    index += gridDim.x;
    if (index >= before(groups).row_tiles * column_tiles) return false;
    u32 reaching;
    for (;; group += 32) {
      reaching = __ballot_sync(~0u, before(min(group + threadIdx.x % 32 + 1, groups)).row_tiles * column_tiles > index);
      if (reaching) break;
    }
    group += __ffs(reaching) - 1;
    const Before start = before(group), end = before(group + 1);
    u32 column = index - start.row_tiles * column_tiles;
    row = start.rows, rows = end.rows - row;
    if (rows > TILE_M) column = take_row_tile(column, column_tiles, end.row_tiles - start.row_tiles);
    // The last column may be narrow, and must not always fall to the same blocks.
    strip = (column + group) % column_tiles * STRIPS;
    return true;
  }

  // Narrows the rows from the group's to those of its tile `inside`, and returns that tile's column.
  DEVICE u32 take_row_tile(u32 inside, u32 column_tiles, u32 row_tiles) {
    const u32 first = inside / (BAND * column_tiles) * BAND, height = min(BAND, row_tiles - first);
    const u32 in_band = inside - first * column_tiles, tile = first + in_band % height;
    const u32 steps = ceil_div(rows, ROW_STEP), fewest = steps / row_tiles, longer = steps % row_tiles;
    const u32 skipped = (tile * fewest + min(tile, longer)) * ROW_STEP;
    row += skipped, rows = min(rows - skipped, (fewest + (tile < longer)) * ROW_STEP);
    return in_band / height;
  }

  DEVICE bool has_strip(const Arguments& args, u32 own) const {
    return own < STRIPS && (strip + own) * STRIP < u32(args.n);
  }
};

// For the first `threads` of every block.
DEVICE void zero_rows_past_the_last_group(const Arguments& args, u32 threads) {
  for (u32 row = before(args.groups).rows + blockIdx.x; row < args.m; row += gridDim.x) {
    NO_UNROLL
    for (u32 pair = threadIdx.x; pair / 8 * 16 < args.n; pair += threads)
      store_zeros(args, row, pair / 8 * 16 + pair % 8);
  }
}
