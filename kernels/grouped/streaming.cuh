// One warp's part of a group's product, by the decode kernel's method, with its settings and its demands of x and the
// weights. K is not split over blocks.
#pragma once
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

  DEVICE GatheredRows(const Arguments& args, u32 source, u32 own_first) : row_bytes(args.matrix[X].row) {
    UNROLL
    for (u32 i = 0; i < COUNT; ++i) sources[i] = MAX_ROWS > 1 ? __shfl_sync(~0u, source, own_first + i * STEP) : source;
  }
  DEVICE i64 operator()(int row) const { return sources[row / STEP] * row_bytes; }
};

#if CODE_BITS == 16
DEVICE DenseStream stream_of(const Arguments& args, u32 group, Slabs slabs, u32 chunk, u32 w_ring, u32 lane) {
  const u8* const weight = reinterpret_cast<const u8*>(args.base[WEIGHT]) + group * args.weight_step;
  return DenseStream(weight, args.matrix[WEIGHT].row, args.n, args.k, slabs.first, chunk, w_ring, lane,
                     args.base[UP_WEIGHT] - args.base[WEIGHT]);
}
#else
DEVICE WeightStream stream_of(const Arguments& args, u32 group, Slabs slabs, u32 chunk, u32 w_ring, u32 lane) {
  const u8* const codes = reinterpret_cast<const u8*>(args.base[WEIGHT]) + group * args.weight_step;
  return WeightStream(codes, section_of<u8>(args, SCALE_SECTION, group), section_of<u8>(args, ZERO_SECTION, group),
                      slabs, ceil_div(args.k, CHUNK), chunk, w_ring, lane);
}
#endif

// Leaves in `sums` the warp's share of the pre-activations of `rows` rows of x. `source` is the one that has the lane's
// number. If WAITS, it requests the first of the weight, and only then waits for the previous kernel.
template <bool WAITS>
DEVICE void multiply(Sums& sums, const Arguments& args, u32 group, u32 source, u32 rows, u32 first_slab, u32 warp) {
  const u32 lane = threadIdx.x % 32, team = warp / WARPS_N, member = warp % WARPS_N, chunk = team % CHUNK_STRIDE;
  const u32 turns = (ceil_div(args.k, CHUNK) + CHUNK_STRIDE - 1 - chunk) / CHUNK_STRIDE;
  const u32 w_ring = warp * W_RING, x_ring = X_RINGS_AT + team * SLOTS * X_SLOT, own_slab = first_slab + member * SLABS;
  const Slabs slabs(own_slab, args.n);
  auto weights = stream_of(args, group, slabs, chunk, w_ring, lane);
  ActivationStream activations(reinterpret_cast<const u8*>(args.base[X]), rows, args.k, 0, chunk, x_ring,
                               member * 32 + lane);
  // With several rows, x's addresses come later than the weight's.
  constexpr u32 AHEAD = WAITS || MAX_ROWS > 1 ? DEPTH : 0;
  UNROLL
  for (u32 turn = 0; turn != AHEAD; ++turn)
    if (turn < turns) weights.next();
  const GatheredRows sources(args, source, activations.first_row);
  Column columns[2 * SLABS];
  UNROLL
  for (u32 i = 0; i < 2 * SLABS; ++i)
    columns[i] = column_of_group<FACTORS>(args, group, own_slab * 16 + 8 * i + lane / 4, i % 2);
  if (WAITS) wait_for_previous_kernel(), release_next_kernel();
  UNROLL
  for (u32 turn = 0; turn < DEPTH; ++turn) {
    if (turn < turns) activations.next(turn, sources);
    if (turn < turns && !AHEAD) weights.next();
    commit_copies();
  }
  Operands operands;
  operands.lane = lane;
  operands.aim_at_x(x_ring, rows);
  if (ZERO_POINTS && !GROUP) {
    UNROLL
    for (u32 s = 0; s < SLABS; ++s)
      operands.row_zeros[s] =
          section_of<u16>(args, ZERO_SECTION, group)[min(slabs.first + s, slabs.count - 1) * 8 + lane / 4];
  }

  u32 slot = 0, free_slot = DEPTH;
  NO_UNROLL
  for (u32 turn = 0; turn < turns; ++turn) {
    wait_for_oldest_chunk(team);
    if (turn + DEPTH < turns) activations.next(free_slot, sources), weights.next();
    commit_copies();
    multiply_chunk(sums, operands, w_ring + slot * W_SLOT, slot * X_SLOT);
    free_slot = slot;
    slot = slot == DEPTH ? 0 : slot + 1;
  }
  UNROLL
  for (u32 i = 0; i < SLABS * M_TILES * 4; ++i) {
    const Column& column = columns[i / (M_TILES * 4) * 2 + i / 2 % 2];
    float& sum = sums[i / (M_TILES * 4)][i / 4 % M_TILES][i % 4];
    sum = sum * (Code::GAIN * float(args.alpha) * column.factor) + (chunk == 0 ? column.bias() : 0);
  }
}
