// The prefill kernels' arithmetic. The tensor cores form the transpose: a strip of the weight is A, and x is B.
#pragma once
#include "gemm/scaled_fragments.cuh"
#include "prefill/ring.cuh"
#include "ptx/wgmma.cuh"

// A batch's steps are converted together, while the batch before them multiplies. Longer batches wait less often. They
// pay for tiles of middling size: smaller ones take longer to start, and larger ones lack the registers.
constexpr bool MIDDLING = WARPGROUPS * TILE_M >= 128 && WARPGROUPS * TILE_M <= 256;
constexpr u32 BATCH = MIDDLING && CODE_BITS == 4 && STEPS == 8 ? 4 : 2;
constexpr u32 SLICES = STAGE_K / 16, STEP_SLICES = STEP_K / 16;
// Nothing may write a batch's A registers until its previous use has been waited for; ptxas does not check that. So
// codes that need no conversion are loaded batch by batch.
constexpr bool CODES_ARE_OPERANDS = DENSE || FP8 && Code::IS_E4M3 && !SCALES_WEIGHTS;
static_assert(STEPS % (2 * BATCH) == 0, "two sets of A registers alternate within a stage");

// A thread's part of one strip in one slot.
struct StripReader {
  u32 codes_at, scales_at, zeros_at;
  float2 row_factors;
  u32 words[SLICES * CODE_BITS / 4];
  Group group;

  DEVICE StripReader(const Ring& ring, u32 warpgroup, float2 row_factors) : row_factors(row_factors) {
    const u32 thread = threadIdx.x % 128, row = thread / 32 * 16 + thread % 16;
    const u32 swizzle = STAGE_K == 128 ? row % 8 : row / 2 % 4;
    codes_at =
        ring.codes(warpgroup) + (CODE_BITS == 4 ? thread * 16 : row * STAGE_K + (thread / 16 % 2 ^ swizzle) * 16);
    if (DENSE) codes_at = ring.codes(warpgroup) + dense_place(thread);
    scales_at = ring.scales(warpgroup) + thread / 4 * 2 * sizeof(SCALE_T);
    zeros_at = ring.zeros(warpgroup) + thread / 4 * 2;
  }

  // Of the 8 elements whose address a thread gives in the first slice. A strip has 64 swizzled rows either way.
  // With two weights, its first half is the gate's.
  DEVICE static u32 dense_place(u32 thread) {
    const u32 warp = thread / 32, lane = thread % 32;
    const u32 row = K_FIRST       ? lane / 16 * 8 + lane % 8
                    : TWO_WEIGHTS ? lane / 8 % 2 * (STRIP / 2) + warp * 8 + lane % 8
                                  : warp * 16 + lane % 16;
    return row * ROW_BYTES + ((K_FIRST ? warp * 2 + lane / 8 % 2 : lane / 16) ^ lane % 8) * 16;
  }

  DEVICE void load_codes(u32 first_slice, u32 slices) {
    UNROLL
    for (u32 slice = first_slice; slice < first_slice + slices; slice += 16 / CODE_BITS)
      if (K_FIRST) load_matrices_transposed(words + 4 * slice, codes_at + slice * 16 * ROW_BYTES);
      else if (DENSE) load_matrices(words + 4 * slice, codes_at ^ slice * 32);
      else if (CODE_BITS == 4)
        *reinterpret_cast<uint4*>(words + slice) =
            *reinterpret_cast<const uint4*>(shared_pointer(codes_at + slice * 512));
      else load_matrices(words + 2 * slice, codes_at ^ slice * 16);
  }

  DEVICE void convert(u32 step, u32 (&a)[4]) {
    UNROLL
    for (u32 i = 0; i < 4; ++i) {
      const u32 slice = step * STEP_SLICES + i / 2 * FP8, record = slice / (SLICES / RECORDS);
      if (slice % (SLICES / RECORDS) == 0 && (FP8 ? i % 2 : i) == 0)
        group.load(shared_pointer(scales_at) + record * STRIP * sizeof(SCALE_T),
                   shared_pointer(zeros_at) + record * STRIP, row_factors);
      const u32 word = words[DENSE ? 4 * slice + i : CODE_BITS == 4 ? slice : 2 * slice + i % 2];
      a[i] = FP8 ? group.quad(word, i % 2) : group.pair(word, i);
      asm volatile("" : "+r"(a[i]));  // or the conversion may sink to between two wgmmas, which serialises them
    }
  }
};

// The same where the sum runs along a quantized weight's rows. A slot then has 64 columns of one strip. A warp takes
// one slice of those, converts a slab of it for each step, and transposes that.
struct TurnedReader {
  u32 codes_at, scales_at, zeros_at;
  u32 words[STEPS * CODE_BITS / 4];

  DEVICE TurnedReader(const Ring& ring, u32 warpgroup, float2) {
    const u32 slice = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    const u32 record = slice / (SLICES / RECORDS) * STRIP + lane / 4 * 2;
    codes_at =
        ring.codes(warpgroup) + (CODE_BITS == 4 ? lane * 16 + slice * 4 : lane * STAGE_K + (slice ^ lane / 2 % 4) * 16);
    scales_at = ring.scales(warpgroup) + record * sizeof(SCALE_T);
    zeros_at = ring.zeros(warpgroup) + record;
  }

  DEVICE void load_codes(u32, u32) {
    UNROLL
    for (u32 slab = 0; slab < STEPS; slab += CODE_BITS / 4)
      if (CODE_BITS == 4) words[slab] = at_address<u32>(codes_at + slab * 512);
      else load_matrices(words + 2 * slab, codes_at + slab * 16 * STAGE_K);
  }

  DEVICE void convert(u32 slab, u32 (&a)[4]) {
    Group group;
    group.load(shared_pointer(scales_at) + slab * 16 * sizeof(SCALE_T), shared_pointer(zeros_at) + slab * 16, {1, 1});
    UNROLL
    for (u32 i = 0; i < 4; ++i)
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(a[i % 2 * 2 + i / 2])
                   : "r"(group.pair(words[CODE_BITS == 4 ? slab : 2 * slab + i % 2], i)));
  }
};

#if K_FIRST && CODE_BITS < 16
using Reader = TurnedReader;
#else
using Reader = StripReader;
#endif

// What a group's scales are multiplied by, for the thread's two rows.
DEVICE float2 row_factors_of(const float* all_factors, const float* units, u32 strip) {
  float factors[2] = {1, 1};
  if (INCLUDES_FACTOR) {
    UNROLL
    for (u32 half = 0; half < 2; ++half) {
      const u32 row = strip * STRIP + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half;
      if (FACTORS) factors[half] = all_factors[row];
      if (FP8) factors[half] = __fdividef(factors[half], units[row]);
    }
  }
  return {factors[0], factors[1]};
}

// FP8 tensor cores keep about 14 bits of a sum, so each stage's is added to the total by ordinary instructions.
DEVICE void promote(Sums& total, Sums& partial, float2 scales) {
  wgmma_wait_for<TILE_M / 2>(partial);
  UNROLL
  for (u32 i = 0; i < TILE_M / 2; ++i)
    total[i] += SCALES_SUMS ? partial[i] * (i / 2 % 2 ? scales.y : scales.x) : partial[i];
  pin<TILE_M / 2>(total);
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

DEVICE void multiply(Sums& total, float2 row_factors, u32 first_stage, u32 last_stage, Ring& ring, u32 warpgroup) {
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
    Reader strip(ring, warpgroup, row_factors);
    if (!CODES_ARE_OPERANDS) strip.load_codes(0, SLICES);
    __syncwarp();  // one lane releases the previous slot for all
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
