// The prefill kernel's last warpgroup. One thread, the producer, fills the ring. The other three warps are the epilogue
// warps, which fetch each tile's epilogue inputs and store its results while the consumers multiply.
#pragma once
#include "gemm/scaled_fragments.cuh"
#include "prefill/tiling.cuh"
#include "ptx/pdl.cuh"

DEVICE void load_strip(const Arguments& args, const Maps& maps, const Ring& ring, u32 warpgroup, u32 strip, u32 stage) {
  const u32 to = ring.codes(warpgroup);
  if (K_FIRST) load_box(to, maps.codes, stage * STAGE_K, strip * STRIP, ring.full());
  else if (CODE_BITS >= 8) load_box(to, maps.codes, strip * STRIP, stage * STAGE_K, ring.full());
  ring.load_packed(warpgroup, args.codes, args.scales, args.zeros, args.chunks, strip, stage);
}

DEVICE void produce(const Arguments& args, const Maps& maps, Work work) {
  Ring ring{shared_address(RING_AT)};
  for (bool first = true; work.remains(args); work.advance(args)) {
    const u32 rows = min(args.m - work.row, TILE_M);
    const TensorMap& x = rows < TILE_M ? maps.x_tail : maps.x;
    for (u32 stage = work.first_stage; stage < work.last_stage; ++stage, ring.advance(), first = false) {
      barrier_wait(ring.empty(), ring.parity ^ 1);  // passes at once on the first lap
      barrier_expect(ring.full(), X_BOXES * rows * ROW_BYTES + work.strips * STRIP_BYTES);
      // Only a quantized weight is read ahead of the wait: the host has seen its writers finish.
      if (first && DENSE) wait_for_previous_kernel();
      UNROLL
      for (u32 i = 0; i < WARPGROUPS; ++i)
        if (i < work.strips) load_strip(args, maps, ring, i, work.strip + i, stage);
      if (first && !DENSE) wait_for_previous_kernel();
      if (first) release_next_kernel();
      UNROLL
      for (u32 i = 0; i < X_BOXES; ++i)
        load_box(ring.x() + i * X_BOX_BYTES, x, work.row, stage * STAGE_K + i * 4 * STEP_K, ring.full());
    }
  }
}

DEVICE void lay_out_columns(const Arguments& args, const Work& work, u32 team, u32 thread) {
  constexpr u32 ROUNDS = ceil_div(WARPGROUPS * STRIP, EPILOGUE_THREADS);
  Column inputs[ROUNDS];
  UNROLL
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 column = work.strip * STRIP + round * EPILOGUE_THREADS + thread;
    inputs[round] = args.epilogue().column<FACTORS>(args.factors, 0, column, thread / 8 % 2);
    if (INCLUDES_FACTOR) inputs[round].factor = FP8 && column < args.n ? args.units[column] : 1;
  }
  UNROLL
  for (u32 round = 0; round < ROUNDS; ++round)
    if (const u32 i = round * EPILOGUE_THREADS + thread; i < WARPGROUPS * STRIP)
      shared_at<float2>(COLUMNS_AT + (team * WARPGROUPS * STRIP + i) * 8) = {
          WEIGHT_GAIN * inputs[round].factor * float(args.alpha), inputs[round].bias()};
}

// It lands where the results will replace it.
DEVICE void fetch_side(const Arguments& args, const Maps& maps, const Work& work, u32 team) {
  const u32 boxes = STAGED && args.pointers.of[SIDE_INPUT] ? work.strips : 0;
  barrier_expect(inputs_ready(team), boxes * OUT_BYTES);
  for (u32 i = 0; i != boxes; ++i)
    load_box(shared_address((team * WARPGROUPS + i) * OUT_BYTES), maps.side, work.owned_row(), (work.strip + i) * STRIP,
             inputs_ready(team));
}

// Where a strip takes several boxes, they go one at a time, so that the next tile's loads get their turn between them.
DEVICE void store_results(const Arguments& args, const Maps& maps, const Work& work, u32 team) {
  const bool takes_turns = STORED_ROWS < OWNED_ROWS && !work.is_last(args);
  for (u32 i = 0; i < work.strips; ++i) {
    const u32 column = (work.strip + i) * (GATED ? STRIP / 2 : STRIP);
    NO_UNROLL
    for (u32 row = 0; row < OWNED_ROWS; row += STORED_ROWS) {
      UNROLL
      for (u32 result = 0; result <= SECOND; ++result) {
        const u32 from =
            shared_address(result * SECOND_AT + (team * WARPGROUPS + i) * OUT_BYTES + row * ROW_BYTES / (1 + GATED));
        store_box(result ? maps.second : maps.out, work.owned_row() + row, column, from);
        if (takes_turns) wait_until_boxes_are_read();
      }
    }
  }
  wait_until_boxes_are_read();
}

// The consumers touch global memory only after `inputs_ready`, and so after this wait.
DEVICE void serve_epilogues(const Arguments& args, const Maps& maps, Work work, u32 warp) {
  const u32 team = TEAMS > 1 ? warp : 0;
  if (TEAMS > 1) {
    if (team == TEAMS) return;
    warp = 0, work.advance(args, team);
  }
  const bool copies = warp == 0 && elect();
  if (copies && STAGED) prefetch_map(maps.out);
  wait_for_previous_kernel();
  for (u32 parity = 0; work.remains(args); work.advance(args, TEAMS), parity ^= 1) {
    const u32 thread = warp * 32 + threadIdx.x % 32, row = work.owned_row() + 8 * thread;
    if (FP8 && args.x_scales && 8 * thread < OWNED_ROWS && row < args.m)
      asm volatile("prefetch.global.L1 [%0];" : : "l"(args.x_scales + row));
    lay_out_columns(args, work, team, thread);
    __syncwarp();
    if (copies) fetch_side(args, maps, work, team);
    if (warp) barrier_arrive_warp(inputs_ready(team));
    barrier_wait(results_ready(team), parity);
    if (copies && STAGED) store_results(args, maps, work, team);
  }
}
