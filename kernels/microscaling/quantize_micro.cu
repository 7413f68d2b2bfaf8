// Quantizes VALUES to CODES and SCALES, a block for each thread. FP4 is written in pairs, the first in the low bits.
// NVFP4 also reads AMAX, the largest magnitude of all, and writes TENSOR_SCALE. Further settings: VALUES_T,
// LARGEST_CODE.
#include "microscaling/formats.cuh"

constexpr int RUNS = BLOCK / RUN;
constexpr float LEAST_NORMAL = 0x1p-126f;

// Rounds up, so that no value saturates.
DEVICE u8 to_e8m0(float scale) { return isfinite(scale) ? max((__float_as_uint(scale) + 0x7fffff) >> 23, 1u) : 255; }

extern "C" __global__ void __launch_bounds__(THREADS) quantize_micro(const __grid_constant__ Arguments args) {
  const Piece piece{args};
  wait_for_previous_kernel();
  float tensor_scale = 1;
  if (BLOCK == 16) {
    tensor_scale = read_element<float>(args.base[AMAX]) / (LARGEST_CODE * 448);
    tensor_scale = tensor_scale < LEAST_NORMAL ? LEAST_NORMAL : tensor_scale;  // which keeps a NaN
    if (piece.index == 0) write_element(args.base[TENSOR_SCALE], tensor_scale);
  }
  if (piece.index >= args.pieces) return;

  float values[RUNS][RUN];
  piece.runs<VALUES_T, RUNS>(VALUES).load(values);
  u32 largest = 0;
  UNROLL
  for (int i = 0; i < BLOCK; ++i) largest = max(largest, magnitude_bits(values[i / RUN][i % RUN]));
  const float wanted = __uint_as_float(largest) / LARGEST_CODE / tensor_scale;
  const u8 code = *piece.scale(piece.across) = BLOCK == 32 ? to_e8m0(wanted) : __nv_fp8_e4m3(wanted).__x & 127;
  const float scale = from_scale(code) * tensor_scale, inverse = 1 / scale;
  UNROLL
  for (int i = 0; i < BLOCK; ++i) {
    float& value = values[i / RUN][i % RUN];
    value = BLOCK == 32 ? value * inverse : scale > 0 ? value / scale : 0;
  }

  if (IS_FP4) {
    float pairs[RUNS / 2][RUN];
    UNROLL
    for (int i = 0; i < BLOCK; i += 2)
      pairs[i / 2 / RUN][i / 2 % RUN] = to_fp4(values[i / RUN][i % RUN]) | to_fp4(values[i / RUN][i % RUN + 1]) << 4;
    piece.runs<u8, RUNS / 2>(CODES).store(pairs);
  } else {
    piece.runs<CODES_T, RUNS>(CODES).store(values);
  }
}
