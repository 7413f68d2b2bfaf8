// A block's loop over its jobs. The next job's first copies are in flight during each epilogue.
//
// `Walk` is the kernel's own. It has the members `job`, `epilogue()`, `factors()`, `order()` and `source_of(row)` for
// its current job, `advance()`, which returns whether there is another, and `completes(sums, warp)`, which returns
// whether this block is to store the tile.
#pragma once
#include "mma_prefill/multiply.cuh"
#include "mma_prefill/results.cuh"

template <class Walk> DEVICE void load_columns(Column (&columns)[SLABS][2], const Walk& walk, const Warp& warp) {
  const u32 first = walk.job.strip * STRIP + warp.slab * 16 + warp.lane / 4;
  UNROLL
  for (u32 i = 0; i < 2 * SLABS; ++i)
    columns[i / 2][i % 2] =
        walk.epilogue().template column<APPLIES_FACTORS>(walk.factors().factors, walk.job.group, first + 8 * i, i % 2);
}

template <class Walk> DEVICE void run_jobs(Walk walk, float alpha) {
  constexpr bool HAS_SPARE_REGISTERS = SLABS * BANDS <= 16;
  const Warp warp;
  Copies copies;
  const auto start_next = [&] {
    const bool exists = walk.advance();
    if (exists) copies.start(walk.factors(), walk.job, [&](u32 row) { return walk.source_of(row); });
    return exists;
  };
  for (bool remains = start_next(); remains;) {
    Sums sums = {};
    Column columns[SLABS][2];
    SlotReader reader(walk.factors(), walk.job, warp);
    if (HAS_SPARE_REGISTERS) load_columns(columns, walk, warp);
    multiply(sums, copies, reader, walk.job, warp);
    if (!HAS_SPARE_REGISTERS) load_columns(columns, walk, warp);
    const Walk done = walk;
    remains = start_next();
    if (done.completes(sums, warp)) Results(done.epilogue(), done.order(), done.job, warp).finish(sums, columns, alpha);
  }
}
