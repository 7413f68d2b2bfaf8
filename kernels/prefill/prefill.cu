// out[M, N] = epilogue(x[M, K] @ weight[N, K].T) for many rows, on sm_90a, with sums in a fixed order.
// x is of 16 bits or, with FP8, of E4M3 in the order of 8-bit codes. The headers list the settings.
//
// Grid: a cluster for each tile or, if SPLIT is 1, up to a block for each. Every block has at least one stage of K.
#include "prefill/copies.cuh"
#include "prefill/finish.cuh"
#include "prefill/multiply.cuh"

// The last warpgroup gives up registers where the consumers would run short. A `trap` anywhere in the kernel would stop
// ptxas from using them.
constexpr u32 LAUNCH_REGISTERS = 65536 / THREADS / 8 * 8, KEPT_REGISTERS = 32;
constexpr u32 CONSUMER_REGISTERS = LAUNCH_REGISTERS + (LAUNCH_REGISTERS - KEPT_REGISTERS) / CONSUMERS / 8 * 8;
constexpr bool MOVES_REGISTERS = CONSUMERS > 1 && TILE_M / 2 * (1 + PROMOTE) + (STAGED ? 56 : 72) > LAUNCH_REGISTERS;

// Every thread calls both. After the first, this block's barriers exist, and after the second, the other blocks' too.
DEVICE void meet_block() {
  asm volatile("barrier.sync 0, %0;" : : "n"(THREADS) : "memory");
  if (SPLIT > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

DEVICE void meet_cluster() {
  if (SPLIT > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
}

DEVICE void consume(const Arguments& args, Work work, u32 warpgroup) {
  // Without the broadcast, ptxas reads a slow special register for it in every stage.
  Ring ring{__shfl_sync(~0u, shared_address(RING_AT), 0)};
  const u32 team = TEAMS > 1 ? warpgroup / WARPGROUPS : 0, member = warpgroup - team * WARPGROUPS;
  const auto pass_turn = [&] {
    if (TEAMS > 1) barrier_arrive_warp(turn_has_come(1 - team));
  };
  work.advance(args, team);
  if (team) ring.skip(work.last_stage);
  for (u32 parity = 0; work.remains(args); work.advance(args, TEAMS), parity ^= 1) {
    if (TEAMS > 1) barrier_wait(turn_has_come(team), parity ^ !team);  // the first team's first wait passes at once
    if (member < work.strips) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
      Sums sums = {};  // left unset, they make this compiler wait for each wgmma before it starts the next
#else
      Sums sums;
#endif
      const float2 row_factors =
          row_factors_of(args.factors, args.units, work.strip_of(warpgroup) * 4 + threadIdx.x / 32 % 4);
      multiply(sums, row_factors, work.first_stage, work.last_stage, ring, member, pass_turn);
      if constexpr (SPLIT > 1) reduce(sums, work.rank, warpgroup);
      barrier_wait(inputs_ready(team), parity);
      activate_all(sums, args, work, warpgroup);
      if constexpr (STAGED && GATED) stage_gated_results(sums, warpgroup);
      else if constexpr (STAGED) stage_results(sums, args, work, warpgroup);
      else store_directly(sums, args, work, warpgroup);
      fence_before_tma();
    } else {
      sit_out(work.last_stage - work.first_stage, ring);
      pass_turn();
      barrier_wait(inputs_ready(team), parity);
    }
    __syncwarp();
    barrier_arrive_warp(results_ready(team));
    if (TEAMS > 1) ring.skip(work.last_stage);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) CLUSTER_OF_SPLIT
    prefill(const __grid_constant__ Arguments args, const __grid_constant__ Maps maps) {
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;  // the broadcast makes them uniform
  Work work(args);
  if (warpgroup == CONSUMERS) {
    if (warp % 4 == 0 && elect()) {
      prefetch_map(maps.x), prefetch_map(maps.x_tail);
      if (CODE_BITS >= 8) prefetch_map(maps.codes);
    }
    work.locate(args);
    asm volatile("" : "+r"(work.row), "+r"(work.strip));  // keeps the divisions here, beside the barriers' set-up
    meet_block();
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(KEPT_REGISTERS));
    if (warp % 4) serve_epilogues(args, maps, work, warp % 4 - 1);
    else if (elect()) produce(args, maps, work);
    __syncwarp();
    meet_cluster();
  } else {
    if (warp == 0 && elect()) init_barriers();
    __syncwarp();
    meet_block();
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(CONSUMER_REGISTERS));
    meet_cluster();
    consume(args, work, warpgroup);
  }
}
