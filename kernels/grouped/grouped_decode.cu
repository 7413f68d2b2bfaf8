// A grouped product for a few rows in each group. A block takes up to MAX_ROWS rows of one group, which it gathers as
// it copies them.
//
// Grid: row_tiles * column_tiles blocks, of which those without rows leave at once.
#include "grouped/streaming.cuh"
#include "grouped/tiles.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    grouped_decode(const __grid_constant__ Arguments args) {
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  __builtin_assume(warp < WARPS);
  const uint2 place = place_of_block(args);
  if (!FINAL_OFFSETS) wait_for_previous_kernel(), release_next_kernel();
  const Tile tile = find_tile<MAX_ROWS>(args, place.x);
  if (!tile.rows) return;

  const u32 first_slab = place.y * WARPS_N * SLABS, base = shared_address(0);
  const bool has_group = tile.group < args.groups;
  Sums sums = {};
  if (has_group) multiply<FINAL_OFFSETS>(sums, args, tile.group, tile.row, tile.rows, first_slab, warp);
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
