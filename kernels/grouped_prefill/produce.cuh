// The grouped prefill kernel's last warpgroup, which fills the ring. TMA cannot gather, so all its threads copy x, 8 to
// a row. One lane of each warp also requests a strip of the weight.
#pragma once
#include "grouped_prefill/work.cuh"
#include "ptx/pdl.cuh"

constexpr u32 PRODUCERS = 128, ROWS_AT_ONCE = PRODUCERS / 8, ROW_ROUNDS = ceil_div(TILE_M, ROWS_AT_ONCE);

constexpr u32 X_BYTES = FP8 ? 1 : 2;

// With so few rows, a group mostly has one tile.
constexpr bool READS_ONCE = TILE_M <= 32;

DEVICE void load_strip(const Arguments& args, const Maps& maps, const Ring& ring, const Work& work, u32 warpgroup,
                       u32 stage) {
  // Of the weight as it is stored.
  const u32 strip = K_FIRST ? stage : work.strip + warpgroup, along = K_FIRST ? work.strip + warpgroup : stage;
  const u32 to = ring.codes(warpgroup), row = strip * STRIP >> TWO_WEIGHTS;
  barrier_add_bytes(ring.full(), STRIP_BYTES);
  if (CODE_BITS >= 8) load_box(to, maps.weight, work.group, row, along * STAGE_K, ring.full());
  if (TWO_WEIGHTS) load_box(to + CODE_BYTES / 2, maps.up_weight, work.group, row, along * STAGE_K, ring.full());
  ring.load_packed<READS_ONCE>(
      warpgroup, reinterpret_cast<const u8*>(args.base[WEIGHT]) + work.group * args.weight_step,
      section_of<u8>(args, SCALE_SECTION, work.group), section_of<u8>(args, ZERO_SECTION, work.group),
      ceil_div(K_FIRST ? args.n : args.k, CHUNK), strip, along);
}

// Requests the weight for the first tile's first lap of the ring, and returns how many stages that has.
DEVICE u32 load_ahead(const Arguments& args, const Maps& maps, u32 warp) {
  const u32 stages = min(stages_of(args), STAGES);
  if (Work work; work.advance(args) && work.has_strip(args, warp) && elect()) {
    NO_UNROLL
    for (u32 stage = 0; stage < stages; ++stage)
      load_strip(args, maps, Ring{shared_address(RING_AT), stage}, work, warp, stage);
  }
  return stages;
}

// A slot's rows past the tile's are left stale, which reaches only sums that are not stored.
DEVICE void produce(const Arguments& args, const Maps& maps, u32 warp) {
  const u32 first_row = threadIdx.x % PRODUCERS / 8, piece = threadIdx.x % 8;
  const u32 place = first_row * ROW_BYTES + (piece ^ first_row % 8) * 16, row_bytes = args.matrix[X].row;
  Ring ring{shared_address(RING_AT)};
  u32 loaded = FINAL_OFFSETS ? load_ahead(args, maps, warp) : 0;
  if (FINAL_OFFSETS) wait_for_previous_kernel(), release_next_kernel();
  for (Work work; work.advance(args); loaded = 0) {
    const int rows_left = work.rows - first_row;
    u32 sources[ROW_ROUNDS];
    UNROLL
    for (u32 i = 0; i < ROW_ROUNDS; ++i)
      sources[i] = source_of(args, work.row + min(first_row + i * ROWS_AT_ONCE, work.rows - 1));
    NO_UNROLL
    for (u32 stage = 0; stage < stages_of(args); ++stage, ring.advance()) {
      barrier_wait(ring.empty(), ring.parity ^ 1);  // passes at once on the first lap
      if (stage >= loaded && work.has_strip(args, warp) && elect()) load_strip(args, maps, ring, work, warp, stage);
      UNROLL
      for (u32 box = 0; box < X_BOXES; ++box) {
        const u32 column = stage * STAGE_K + (box * ROW_BYTES + piece * 16) / X_BYTES;
        const u32 to = ring.x() + box * X_BOX_BYTES + place;
        const char* const from = args.base[X] + column * X_BYTES;
        UNROLL
        for (u32 i = 0; i < ROW_ROUNDS; ++i) {
          asm volatile("" : "+r"(sources[i]));  // or each becomes a whole address, for which the registers lack
          if (int(i * ROWS_AT_ONCE) < rows_left)
            copy_or_zero(to + i * ROWS_AT_ONCE * ROW_BYTES, from + u64(sources[i]) * row_bytes, column < u32(args.k));
        }
      }
      if (FP8 && stage == stages_of(args) - 1 && piece == 0) {
        UNROLL
        for (u32 i = 0; i < ROW_ROUNDS; ++i)
          if (int(i * ROWS_AT_ONCE) < rows_left)
            copy_word(x_scales_in(ring) + (first_row + i * ROWS_AT_ONCE) * 4, args.base[A_SCALE] + u64(sources[i]) * 4);
      }
      barrier_arrive_after_copies(ring.full());
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}
