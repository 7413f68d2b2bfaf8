// A grouped product for many rows in each group, by mma.sync, on sm_80 and later. It gathers the rows of x as it copies
// them. They are aligned to 16 bytes, and K is a multiple of 8. The headers list the settings.
//
// Grid: up to RESIDENT blocks for each multiprocessor, each of which takes one tile after another.
#include "grouped/table.cuh"
#include "mma_prefill/jobs.cuh"
#include "ptx/pdl.cuh"

struct Walk {
  const Arguments& args;
  GroupedWork<STRIPS> work;
  Job job;

  DEVICE bool advance() {
    if (!work.advance(args)) return false;
    // The broadcast tells the compiler that the choice of a main loop is uniform.
    job = {work.group, work.row, __shfl_sync(~0u, work.rows, 0), work.strip, 0, ceil_div(args.k, STAGE_K)};
    return true;
  }

  DEVICE const u8* weight(Role role) const {
    return reinterpret_cast<const u8*>(args.base[role]) + job.group * args.weight_step;
  }
  DEVICE Factors factors() const {
    const Matrix& dense = args.matrix[WEIGHT];
    return {args.base[X],
            weight(WEIGHT),
            weight(UP_WEIGHT),
            section_of<u8>(args, SCALE_SECTION, job.group),
            section_of<u8>(args, ZERO_SECTION, job.group),
            section_of<float>(args, FACTOR_SECTION, job.group),
            u32(args.matrix[X].row),
            u32(K_FIRST ? dense.column : dense.row),
            u32(args.n),
            u32(DENSE ? dense.columns : args.k)};  // a copy of x may have a padded K
  }
  DEVICE Epilogue epilogue() const { return args.epilogue(); }
  DEVICE const u32* order() const { return section_of<u32>(args, COLUMN_SECTION, job.group); }
  DEVICE u32 source_of(u32 row) const { return ::source_of(args, row); }
  DEVICE bool completes(Sums&, const Warp&) const { return true; }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    grouped_mma_prefill(const __grid_constant__ Arguments args) {
  wait_for_previous_kernel();
  release_next_kernel();
  if (threadIdx.x < 32) fill_table(args);
  __syncthreads();
  run_jobs(Walk{args}, args.alpha);
  zero_rows_past_the_last_group(args, THREADS);
}
