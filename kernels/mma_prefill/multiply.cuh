// The main loop. The weight is the A operand of mma.m16n8k16, and a band of x is B.
//
// Each step's operands are read and converted during the step before. So a stage's one barrier comes before its last
// step, whose multiplications hide the reading of the next stage.
#pragma once
#include "mma_prefill/copies.cuh"

// A warp's operands for one step of its first USED bands.
template <u32 USED> struct Fragments {
  u32 a[SLABS][4], b[USED / 2][4];

  DEVICE void multiply(Sums& sums) const {
    UNROLL
    for (u32 i = 0; i < SLABS * USED; ++i) {
      const u32 slab = i / USED, band = slab % 2 ? USED - 1 - i % USED : i % USED;  // so neighbours share an operand
      mma(sums[slab][band], a[slab], b[band / 2] + band % 2 * 2);
    }
  }
};

struct SlotReader {
  Reader slabs[SLABS];
  float2 row_factors[SLABS];
  u32 x;

  DEVICE SlotReader(const Factors& in, const Job& job, const Warp& warp) {
    const u32 first = min(job.strip * 4 + warp.slab, ceil_div(in.n, STRIP) * 4 - SLABS);
    UNROLL
    for (u32 s = 0; s < SLABS; ++s) row_factors[s] = row_factors_of(in.factors, nullptr, first + s);
  }

  DEVICE void aim(u32 slot, const Warp& warp) {
    const u32 strip = warp.slab / 4, lane = warp.lane;
    x = slot + (lane / 16 * 8 + lane % 8) * ROW_BYTES + (lane / 8 % 2 ^ lane % 8) * 16;
    UNROLL
    for (u32 s = 0; s < SLABS; ++s)
      slabs[s] = {slot + CODES_AT + strip * CODE_BYTES, slot + RECORDS_AT + strip * RECORD_BYTES, warp.slab % 4 + s,
                  lane, row_factors[s]};
  }

  template <u32 USED> DEVICE void read(Fragments<USED>& into, u32 step) {
    UNROLL
    for (u32 s = 0; s < SLABS; ++s)
      if (step % Reader::SLICES_IN_A_LOAD == 0) slabs[s].load_codes(step, 1);
    UNROLL
    for (u32 band = 0; band < USED; band += 2) load_matrices(into.b[band / 2], (x ^ step * 32) + band * 8 * ROW_BYTES);
    UNROLL
    for (u32 s = 0; s < SLABS; ++s) slabs[s].convert(step, into.a[s]);
  }
};

DEVICE void wait_for_next_stage() {
  wait_for_copies<STAGES - 2>();
  __syncthreads();
}

// Adds a job, whose copies have been started, over the fewest bands that cover its rows.
template <u32 USED = ROW_STEP / 8>
DEVICE void multiply(Sums& sums, Copies& copies, SlotReader& reader, const Job& job, const Warp& warp) {
  if constexpr (USED < BANDS)
    if (job.rows > USED * 8) return multiply<USED + ROW_STEP / 8>(sums, copies, reader, job, warp);
  const u32 first_slot = shared_address(0), last_slot = first_slot + (STAGES - 1) * SLOT_BYTES;
  u32 slot = first_slot, free_slot = last_slot;
  Fragments<USED> fragments[2];
  wait_for_next_stage();
  reader.aim(slot, warp), reader.read(fragments[0], 0);
  NO_UNROLL
  for (u32 stage = 0; stage < job.stages; ++stage) {
    UNROLL
    for (u32 step = 0; step < STEPS; ++step) {
      if (step == STEPS - 1) {
        wait_for_next_stage();
        free_slot = slot, slot = slot == last_slot ? first_slot : slot + SLOT_BYTES;
        reader.aim(slot, warp);
      }
      reader.read(fragments[1 - step % 2], (step + 1) % STEPS);
      if (step == (USED > 8)) copies.next<USED * 8>(free_slot);  // a large tile is 5% faster with them a step later
      fragments[step % 2].multiply(sums);
    }
  }
  __syncthreads();
}
