// A grouped product for many rows in each group, by the prefill kernel's method, on sm_90a. The rows of x are aligned
// to 16 bytes, and a whole number of those long. With FP8, x is of E4M3, in the order of 8-bit codes, and has a scale
// for each row. The headers list the settings.
//
// Grid: up to a block for each multiprocessor, which takes one tile after another.
#include "grouped_prefill/produce.cuh"
#include "grouped_prefill/results.cuh"
#include "prefill/multiply.cuh"

constexpr u32 LAUNCH_REGISTERS = 65536 / THREADS / 8 * 8;
constexpr u32 CONSUMER_REGISTERS = LAUNCH_REGISTERS + (LAUNCH_REGISTERS - KEPT_REGISTERS) / WARPGROUPS / 8 * 8;
constexpr bool MOVES_REGISTERS = WARPGROUPS > 1 && TILE_M / 2 * (1 + PROMOTE) + 64 > LAUNCH_REGISTERS;

template <u32 ROWS> DEVICE void scale_rows(Sums& sums, u32 scales) {
  UNROLL
  for (u32 i = 0; i < ROWS / 2; i += 4) {
    const float2 pair = at_address<float2>(scales + row_of(i) * 4);
    sums[i] *= pair.x, sums[i + 1] *= pair.y, sums[i + 2] *= pair.x, sums[i + 3] *= pair.y;
  }
}

// Each width costs compile time, and a large tile's narrow ones are seldom used, so every second of those is left out.
constexpr u32 width_after(u32 rows) { return rows + (TILE_M > 32 && rows < TILE_M / 2 ? 2 : 1) * ROW_STEP; }

// With the narrowest wgmma that covers the tile's rows. Each stage is finished before the next begins: ptxas serialises
// the wgmmas of a kernel with several widths if any is in flight from one turn of a loop to the next.
template <u32 ROWS = width_after(0)>
DEVICE void multiply_rows(u32 rows, Sums& sums, float2 row_factors, u32 stages, Ring& ring, u32 warpgroup) {
  if constexpr (ROWS < TILE_M)
    if (rows > ROWS) return multiply_rows<width_after(ROWS)>(rows, sums, row_factors, stages, ring, warpgroup);
  Sums partial = {};
  if (PROMOTE) {
    UNROLL
    for (u32 i = 0; i < ROWS / 2; ++i) sums[i] = 0;
  }
  NO_UNROLL
  for (u32 stage = 0; stage < stages; ++stage, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    fence_before_tma();  // wgmma reads as TMA does, and ordinary copies wrote x
    Reader strip = ring.reader(warpgroup, row_factors);
    if (!CODES_ARE_OPERANDS) strip.load_codes(0, SLICES);
    __syncwarp();  // one lane releases the slot for all
    UNROLL
    for (u32 first = 0; first < STEPS; first += BATCH) {
      u32 a[BATCH][4];
      convert_batch(a, strip, first);
      issue<ROWS>(PROMOTE ? partial : sums, a, first, ring, stage > 0 && !PROMOTE);
      if (first > 0 && first + 2 * BATCH < STEPS) wgmma_wait_for_all_but_last();
    }
    if (PROMOTE) promote<ROWS>(sums, partial, SCALES_SUMS ? scale_pair(shared_pointer(strip.scales_at)) : float2{});
    else wgmma_wait_for<ROWS / 2>(sums);
    if (FP8 && stage == stages - 1) scale_rows<ROWS>(sums, x_scales_in(ring));
    if (FP8) __syncwarp();
    barrier_arrive_warp(ring.empty());
  }
}

DEVICE void consume(const Arguments& args, u32 warpgroup) {
  // The broadcasts tell ptxas what is uniform.
  Ring ring{__shfl_sync(~0u, shared_address(RING_AT), 0)};
  Results results(warpgroup);
  for (Work work; work.advance(args);) {
    const u32 strip = work.strip + warpgroup;
    if (!work.has_strip(args, warpgroup)) {
      sit_out(stages_of(args), ring);
      continue;
    }
    const float2 row_factors =
        row_factors_of(section_of<float>(args, FACTOR_SECTION, work.group),
                       section_of<float>(args, UNIT_SECTION, work.group), strip * 4 + threadIdx.x / 32 % 4);
    const auto column = [&](u32 half) {
      constexpr bool UNITS = FP8 && INCLUDES_FACTOR;
      return column_of_group < APPLIES_FACTORS || UNITS > (args, work.group, strip * STRIP + column_of(2 * half), half,
                                                           UNITS ? UNIT_SECTION : FACTOR_SECTION);
    };
    const Column columns[2] = {column(0), column(1)};
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
    Sums sums = {};  // as in prefill.cu
#else
    Sums sums;
#endif
    multiply_rows(__shfl_sync(~0u, work.rows, 0), sums, row_factors, stages_of(args), ring, warpgroup);
    results.store(args, work, columns, sums);
  }
  zero_rows_past_the_last_group(args, 128 * WARPGROUPS);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    grouped_prefill(const __grid_constant__ Arguments args, const __grid_constant__ Maps maps) {
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;
  if (warp == 1 && elect()) {
    Ring{shared_address(RING_AT)}.init_barriers(PRODUCERS);
    publish_barriers();
    if (CODE_BITS >= 8) prefetch_map(maps.weight);
    if (TWO_WEIGHTS) prefetch_map(maps.up_weight);
  }
  if (!FINAL_OFFSETS) wait_for_previous_kernel(), release_next_kernel();
  if (warp == 0) fill_table(args);
  __syncthreads();
  if (warpgroup == WARPGROUPS) {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(KEPT_REGISTERS));
    produce(args, maps, warp % 4);
  } else {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(CONSUMER_REGISTERS));
    if (FINAL_OFFSETS) wait_for_previous_kernel(), release_next_kernel();
    consume(args, warpgroup);
  }
}
