// The prefill kernels' arithmetic. The tensor cores form the transpose: a strip of the weight is A, and x is B.
#pragma once
#include "prefill/ring.cuh"
#include "ptx/wgmma.cuh"

// A batch's steps are converted together, while the batch before them multiplies. Longer batches wait less often. They
// pay for tiles of middling size: smaller ones take longer to start, and larger ones lack the registers.
constexpr bool MIDDLING = WARPGROUPS * TILE_M >= 128 && WARPGROUPS * TILE_M <= 256;
constexpr u32 BATCH = MIDDLING && CODE_BITS == 4 && STEPS == 8 ? 4 : 2;
// Nothing may write a batch's A registers until its previous use has been waited for; ptxas does not check that. So
// codes that need no conversion are loaded batch by batch.
constexpr bool CODES_ARE_OPERANDS = DENSE || FP8 && Code::IS_E4M3 && !SCALES_WEIGHTS;
static_assert(STEPS % (2 * BATCH) == 0, "two sets of A registers alternate within a stage");

// FP8 tensor cores keep about 14 bits of a sum, so each stage's is added to the total by ordinary instructions.
template <u32 ROWS = TILE_M> DEVICE void promote(Sums& total, Sums& partial, float2 scales) {
  wgmma_wait_for<ROWS / 2>(partial);
  UNROLL
  for (u32 i = 0; i < ROWS / 2; ++i)
    total[i] += SCALES_SUMS ? partial[i] * (i / 2 % 2 ? scales.y : scales.x) : partial[i];
  pin<ROWS / 2>(total);
}

DEVICE void convert_batch(u32 (&a)[BATCH][4], Reader& strip, u32 first) {
  if (CODES_ARE_OPERANDS) strip.load_codes(first * STEP_SLICES, BATCH * STEP_SLICES);
  UNROLL
  for (u32 i = 0; i < BATCH; ++i) strip.convert(first + i, a[i]);
}

// Issues the batch that begins with step `first`, for the first ROWS rows of the tile.
template <u32 ROWS> DEVICE void issue(Sums& sums, u32 (&a)[BATCH][4], u32 first, const Ring& ring, bool accumulates) {
  wgmma_fence();
  UNROLL
  for (u32 step = first; step < first + BATCH; ++step) {
    const u64 x = swizzled_rows_at(ring.x()) + (step / 4 * X_BOX_BYTES + step % 4 * 32) / 16;
    wgmma<ROWS>(sums, a[step - first], x, step > 0 || accumulates);
  }
  wgmma_commit();
}

// `nearly_done` is called once the last stage has arrived.
template <class Signal>
DEVICE void multiply(Sums& total, float2 row_factors, u32 first_stage, u32 last_stage, Ring& ring, u32 warpgroup,
                     Signal nearly_done) {
  Sums partial = {};
  Sums& sums = PROMOTE ? partial : total;
  if (PROMOTE) {
    UNROLL
    for (float& sum : total) sum = 0;
  }
  float2 scales = {};
  u32 previous_slot = 0;
  NO_UNROLL
  for (u32 stage = first_stage; stage < last_stage; ++stage, ring.advance()) {
    const bool follows = stage > first_stage;
    barrier_wait(ring.full(), ring.parity);
    Reader strip = ring.reader(warpgroup, row_factors);
    if (!CODES_ARE_OPERANDS) strip.load_codes(0, SLICES);
    __syncwarp();  // one lane releases the previous slot for all
    if (stage + 1 == last_stage) nearly_done();
    UNROLL
    for (u32 first = 0; first < STEPS; first += BATCH) {
      u32 a[BATCH][4];
      convert_batch(a, strip, first);
      if (PROMOTE && first == 0) {
        wgmma_fence();  // or ptxas moves the conversion past the wait, where the tensor cores idle
        promote(total, partial, scales);
        if (SCALES_SUMS) scales = scale_pair(shared_pointer(strip.scales_at));
      }
      issue<TILE_M>(sums, a, first, ring, follows && !PROMOTE);
      if (!PROMOTE || first > 0) wgmma_wait_for_all_but_last();
      // Only now has the previous stage's last batch finished reading x.
      if (first == 0 && follows) barrier_arrive_warp(previous_slot);
    }
    previous_slot = ring.empty();
  }
  if (PROMOTE) promote(total, partial, scales);
  else wgmma_wait_for<TILE_M / 2>(total);
  __syncwarp();
  barrier_arrive_warp(previous_slot);
}

// A warpgroup without a strip in this tile still keeps step with the ring.
DEVICE void sit_out(u32 stages, Ring& ring) {
  for (u32 stage = 0; stage < stages; ++stage, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    __syncwarp();
    barrier_arrive_warp(ring.empty());
  }
}
