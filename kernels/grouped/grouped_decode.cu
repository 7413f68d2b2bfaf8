// A grouped product by the decode kernel's method, with its settings and its demands of x and the weights. A block
// takes up to MAX_ROWS rows of one group, which it gathers as it copies them. K is not split over blocks.
//
// Grid: row_tiles * column_tiles blocks, of which those without rows leave at once.
#include "decode/copies.cuh"
#include "decode/multiply.cuh"
#include "decode/reduce.cuh"
#include "grouped/groups.cuh"
#include "ptx/pdl.cuh"

// Where the rows are that one thread copies.
struct GatheredRows {
  static constexpr u32 STEP = 2 * WARPS_N, COUNT = ceil_div(MAX_ROWS, STEP);
  u32 sources[COUNT];
  i64 row_bytes;

  DEVICE GatheredRows(const Arguments& args, const Tile& tile, u32 first_row) : row_bytes(args.matrix[X].row) {
    UNROLL
    for (u32 i = 0; i < COUNT; ++i) sources[i] = source_of(args, tile.row + min(first_row + i * STEP, tile.rows - 1));
  }
  DEVICE i64 operator()(int row) const { return sources[row / STEP] * row_bytes; }
};

DEVICE void multiply(Sums& sums, const Arguments& args, const Tile& tile, u32 first_slab, u32 warp, u32 lane) {
  const u32 team = warp / WARPS_N, member = warp % WARPS_N, n = args.n, k = args.k;
  const u32 chunks = ceil_div(k, CHUNK), turns = (chunks + TEAMS - 1 - team) / TEAMS;
  const u32 w_ring = warp * W_RING, x_ring = X_RINGS_AT + team * SLOTS * X_SLOT;
  const Slabs slabs(first_slab + member * SLABS, n);
  const u8* const weight = reinterpret_cast<const u8*>(args.base[WEIGHT]) + tile.group * args.weight_step;
#if CODE_BITS == 16
  DenseStream weights(weight, args.matrix[WEIGHT].row, n, k, slabs.first, team, w_ring, lane);
#else
  WeightStream weights(weight, section_of<u8>(args, SCALE_SECTION, tile.group),
                       section_of<u8>(args, ZERO_SECTION, tile.group), slabs, chunks, team, w_ring, lane);
#endif
  ActivationStream activations(reinterpret_cast<const u8*>(args.base[X]), tile.rows, k, 0, team, x_ring,
                               member * 32 + lane);
  const GatheredRows rows(args, tile, activations.first_row);
  UNROLL
  for (u32 turn = 0; turn < DEPTH; ++turn) {
    if (turn < turns) weights.next(), activations.next(turn, rows);
    commit_copies();
  }
  Operands operands;
  operands.lane = lane;
  operands.aim_at_x(x_ring, tile.rows);
  if (ZERO_POINTS && !GROUP) {
    UNROLL
    for (u32 s = 0; s < SLABS; ++s)
      operands.row_zeros[s] =
          section_of<u16>(args, ZERO_SECTION, tile.group)[min(slabs.first + s, slabs.count - 1) * 8 + lane / 4];
  }

  u32 slot = 0, free_slot = DEPTH;
  NO_UNROLL
  for (u32 turn = 0; turn < turns; ++turn) {
    wait_for_oldest_chunk(team);
    if (turn + DEPTH < turns) activations.next(free_slot, rows), weights.next();
    commit_copies();
    multiply_chunk(sums, operands, w_ring + slot * W_SLOT, slot * X_SLOT);
    free_slot = slot;
    slot = slot == DEPTH ? 0 : slot + 1;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    grouped_decode(const __grid_constant__ Arguments args) {
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  __builtin_assume(warp < WARPS);
  const uint2 place = place_of_block(args);
  // Even a quantized weight must wait, since the offsets say which one it is.
  wait_for_previous_kernel();
  release_next_kernel();
  const Tile tile = find_tile<MAX_ROWS>(args, place.x);
  if (!tile.rows) return;

  const u32 first_slab = place.y * WARPS_N * SLABS, base = shared_address(0);
  const bool has_group = tile.group < group_count(args);
  Sums sums = {};
  if (has_group) multiply(sums, args, tile, first_slab, warp, lane);
  share_sums(sums, base, 0, warp * W_RING, lane);
  NO_UNROLL
  for (u32 quad = threadIdx.x; quad < BLOCK_QUADS; quad += THREADS) {
    const auto [row, column] = corner_of(first_slab, quad);
    if (row >= tile.rows || column >= args.n) continue;
    // The factors are padded to whole strips.
    const float* const factors = section_of<float>(args, FACTOR_SECTION, tile.group) + column;
    const float low = FACTORS && has_group ? factors[0] : 1, high = FACTORS && has_group ? factors[8] : 1;
    const float4 sum = owned_sum(base, quad);
    finish(args, tile.group, tile.row + row, column, {sum.x * Code::GAIN * low, sum.z * Code::GAIN * high});
    if (row + 1 < tile.rows)
      finish(args, tile.group, tile.row + row + 1, column, {sum.y * Code::GAIN * low, sum.w * Code::GAIN * high});
  }
}
