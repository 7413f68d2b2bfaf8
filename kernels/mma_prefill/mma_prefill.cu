// out[M, N] = epilogue(x[M, K] @ weight[N, K].T) for many rows, by mma.sync, on sm_80 and later. The rows of x and of a
// dense weight are aligned to 16 bytes, and K is a multiple of 8. The headers list the settings.
//
// Grid: up to RESIDENT blocks for each multiprocessor, which divide the tiles as stream_k.cuh says.
#include "gemm/stream_k.cuh"
#include "mma_prefill/jobs.cuh"
#include "ptx/pdl.cuh"

struct Arguments {
  const char* x;
  const u8 *codes, *scales, *zeros;
  const float* factors;
  PartialSums partial;
  EpiloguePointers pointers;
  double alpha, beta;
  u32 m, n, k, x_row_bytes, weight_row_bytes, full_band_tiles;
  Divisor band_tiles, band_height, last_band_height;
  Sharing sharing;
  EpilogueSteps steps;
};

// Tiles are numbered down a band of rows, then across it, so that those rows stay in L2 while the weight streams by.
struct Walk {
  const Arguments& args;
  Segments segments;
  Job job;

  DEVICE bool advance() {
    if (!segments.advance(args.sharing)) return false;
    const Divisor height = segments.tile < args.full_band_tiles ? args.band_height : args.last_band_height;
    const u32 band = args.band_tiles.quotient(segments.tile), inside = args.band_tiles.remainder(segments.tile);
    const u32 row = (band * u32(args.band_height.value) + height.remainder(inside)) * TILE_M;
    job = {0,
           row,
           min(args.m - row, TILE_M),
           height.quotient(inside) * STRIPS,
           segments.first_stage,
           segments.last_stage - segments.first_stage};
    return true;
  }

  DEVICE Factors factors() const {
    return {args.x, args.codes, nullptr, args.scales, args.zeros, args.factors, args.x_row_bytes, args.weight_row_bytes,
            args.n, args.k};
  }
  DEVICE Epilogue epilogue() const { return {args.pointers, args.steps, args.n}; }
  DEVICE const u32* order() const { return nullptr; }
  DEVICE u32 source_of(u32 row) const { return row; }
  DEVICE bool completes(Sums& sums, const Warp& warp) const {
    return args.partial.exchange<WARPS, SLABS * BANDS * 4>(args.sharing, segments, warp.index, sums[0][0]);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) mma_prefill(const __grid_constant__ Arguments args) {
  const Walk walk{args, Segments(args.sharing)};
  wait_for_previous_kernel();
  release_next_kernel();
  run_jobs(walk, args.alpha);
}
