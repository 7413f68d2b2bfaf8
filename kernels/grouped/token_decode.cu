// A grouped product for one token, whose rows are its slots. Each has an id in place of an offset, so nothing is
// sorted.
//
// Without SUMS_SLOTS, a block takes some columns of one slot. With it, a block takes all PRODUCTS slots, and stores the
// sum of their rows, each times its share, and of any residual. The kernel before must then be this one in its other
// form, which lets this start only once the ids, the shares and the weights are final.
//
// Grid: row_tiles * column_tiles blocks.
#include "common/any_float.cuh"
#include "grouped/streaming.cuh"

static_assert(MAX_ROWS == 1 && BLOCK_QUADS <= THREADS, "a thread finishes at most one quad");

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) token_decode(const __grid_constant__ Arguments args) {
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), columns = args.column_tiles;
  __builtin_assume(warp < WARPS);
  const u32 slot = SUMS_SLOTS ? warp / WARPS_N / CHUNK_STRIDE : blockIdx.x / columns;
  const u32 first_slab = blockIdx.x % columns * WARPS_N * SLABS, base = shared_address(0);
  const u32 column = corner_of(first_slab, threadIdx.x).y;
  const bool finishes = threadIdx.x < BLOCK_QUADS;
  const char* const id_at = element_at(args, IDS, slot, 0);
  if (!SUMS_SLOTS) wait_for_previous_kernel(), release_next_kernel();
  const u64 id = read_index(id_at, args.matrix[IDS].columns);  // unsigned, a negative one is above every group
  const bool has_group = id < args.groups;
  const u32 row = SUMS_SLOTS ? 0 : slot;
  const Quad<1> quad(args.epilogue(), row, row + finishes, column);
  const float share = SUMS_SLOTS ? read_any_float<float>(element_at(args, SHARES, 0, slot), args.shares_type) : 1;

  Sums sums = {};
  if (has_group) {  // a skipped slot's share may be NaN
    multiply<SUMS_SLOTS>(sums, args, id, slot, 1, first_slab, warp);
    UNROLL
    for (u32 i = 0; i < 4 * SLABS; ++i) sums[i / 4][0][i % 4] *= share;
  } else if (SUMS_SLOTS) {
    wait_for_previous_kernel();
  }
  share_sums(sums, base, 0, warp * W_RING, threadIdx.x % 32);
  if (!finishes) return;
  const float4 z = owned_sum(base, threadIdx.x);
  if (has_group || SUMS_SLOTS) quad.store(args.epilogue(), ACTIVATION, row, row + 1, column, {{z.x}, {z.z}});
  else store_zeros(args, row, column);
}
