// A grouped product for a few rows in each group. A block takes up to MAX_ROWS rows of one group, which it gathers as
// it copies them. If it is given IDS, it also sorts the rows.
//
// Grid: row_tiles * column_tiles blocks, of which those without rows leave at once.
#include "grouped/own_sort.cuh"
#include "grouped/streaming.cuh"

static_assert(W_RING >= 4 * MOST_COUNTED_GROUPS, "a warp counts in its ring");

struct Rows {
  Tile tile;
  u32 source;  // the row of x for the tile's row that has the lane's number, or for its last
};

DEVICE Rows look_up_tile(const Arguments& args, u32 index) {
  if (!FINAL_OFFSETS) release_next_kernel();
  const Tile tile = find_tile<MAX_ROWS>(args, index);
  return {tile,
          tile.rows && tile.group < args.groups ? source_of(args, tile.row + min(threadIdx.x % 32, tile.rows - 1)) : 0};
}

DEVICE Rows sort_for_tile(const Arguments& args, uint2 place, u32 warp) {
  const OwnSort sort(args, warp * W_RING);
  if (blockIdx.x == 0) {
    if (warp == 0) sort.publish_offsets(args);
    __syncthreads();
  }
  release_next_kernel();
  const Tile tile = find_tile<MAX_ROWS>(args, place.x, sort.counts);
  if (!tile.rows) return {tile};
  const u32 pair = sort.pair_in(args, tile), source = pair / u32(args.matrix[PLACES].columns);
  if (const u32 row = tile.row + threadIdx.x; place.y == 0 && threadIdx.x < tile.rows) {
    reinterpret_cast<u32*>(args.base[PLACES])[pair] = tile.group < args.groups ? row : ~0u;
    reinterpret_cast<u32*>(args.base[SOURCES])[row] = source;
  }
  return {tile, source};
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    grouped_decode(const __grid_constant__ Arguments args) {
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  __builtin_assume(warp < WARPS);
  const uint2 place = place_of_block(args);
  if (!FINAL_OFFSETS) wait_for_previous_kernel();
  const auto [tile, source] =
      !FINAL_OFFSETS && args.base[IDS] ? sort_for_tile(args, place, warp) : look_up_tile(args, place.x);
  if (!tile.rows) return;

  const u32 first_slab = place.y * WARPS_N * SLABS, base = shared_address(0);
  const bool has_group = tile.group < args.groups;
  Sums sums = {};
  if (has_group) multiply<FINAL_OFFSETS>(sums, args, tile.group, source, tile.rows, first_slab, warp);
  else if (FINAL_OFFSETS) wait_for_previous_kernel();
  share_sums(sums, base, 0, warp * W_RING, threadIdx.x % 32);
  NO_UNROLL
  for (u32 quad = threadIdx.x; quad < BLOCK_QUADS; quad += THREADS) {
    const auto [row, column] = corner_of(first_slab, quad);
    if (row >= tile.rows) continue;
    const float4 z = owned_sum(base, quad);
    finish(args, has_group, tile.row + row, tile.row + tile.rows, column, {{z.x, z.y}, {z.z, z.w}});
  }
}
