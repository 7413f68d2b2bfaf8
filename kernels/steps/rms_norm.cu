// The RMS norm of each row, by a block of whole warps. The result is rounded to the source's type.
//
// Settings: SOURCE_T, GAIN_T, OUT_T and REAL. With a LARGEST_CODE the row is then quantized, as by quantize_tiles.cu,
// which explains INTERLEAVED and RELEASES; `out` may then be wider than the source, and is padded with zeros.
#include "common/norm.cuh"
#include "ptx/pdl.cuh"
#include "steps/block_rows.cuh"
#include "steps/row_codes.cuh"

enum Role { SOURCE, GAIN, OUT, SCALES, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  NormOptions norm;
  Matrix matrix[ROLES];
};

using Row = BlockRow<Arguments>;

template <class Out> DEVICE void store(const Row& row, u32 part, const Values& values) {
  const auto runs = row.runs<Out>(OUT, part);
  if constexpr (INTERLEAVED) {
    UNROLL
    for (int r = 0; r < RUNS; ++r) write_interleaved<Out>(runs.start[r], runs.length[r], values[r]);
  } else {
    runs.store(values);
  }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, sizeof(REAL) == 8 ? 1 : 2)
    rms_norm(const __grid_constant__ Arguments args) {
  const Matrix& source = args.matrix[SOURCE];
  const u32 batch = blockIdx.x / u32(source.rows), parts = parts_of(args.matrix[OUT]);
  const Row row{args, batch, blockIdx.x - batch * source.rows};
  // Early, so that the next kernel fetches its weight meanwhile. Its wait for this one covers the one before too.
  if (RELEASES) release_next_kernel();
  wait_for_previous_kernel();

  // Most rows are one part, which stays in registers. Longer ones come from L2 again.
  Values values, gains;
  const auto load = [&](u32 part) {
    row.runs<SOURCE_T>(SOURCE, part).load(values);
    row.runs<GAIN_T>(GAIN, part).load(gains);
  };
  REAL squares = 0;
  NO_UNROLL
  for (u32 part = 0; part < parts; ++part) {
    load(part);
    each_element([&](int r, int i) { squares += values[r][i] * values[r][i]; });
  }
  const RowFactor<REAL> factor(
      warp_sum(one_from_each_warp(warp_sum(squares))), source.columns, args.norm.eps,
      [&](u32 i) { return widen<REAL>(read_element<SOURCE_T>(row.start(SOURCE) + i * source.column)); });
  const auto normalize = [&](u32 part) {
    if (parts > 1) load(part);
    each_element([&](int r, int i) { values[r][i] = factor.normed(values[r][i], gains[r][i], args.norm.offset); });
    if (LARGEST_CODE) each_element([&](int r, int i) { values[r][i] = widen<REAL>(round_to<SOURCE_T>(values[r][i])); });
  };

  float inverse = 1;
  if (LARGEST_CODE) {
    u32 largest = 0;
    NO_UNROLL
    for (u32 part = 0; part < parts; ++part) {
      normalize(part);
      each_element([&](int r, int i) { largest = max(largest, magnitude_bits(values[r][i])); });
    }
    const float scale = scale_for(__uint_as_float(warp_max(one_from_each_warp(warp_max(largest)))));
    if (threadIdx.x == 0) *reinterpret_cast<float*>(row.start(SCALES)) = scale;
    inverse = 1 / scale;
  }
  NO_UNROLL
  for (u32 part = 0; part < parts; ++part) {
    if (!LARGEST_CODE || parts > 1) normalize(part);
    if (LARGEST_CODE) each_element([&](int r, int i) { values[r][i] *= inverse; });
    store<OUT_T>(row, part, values);
  }
}
