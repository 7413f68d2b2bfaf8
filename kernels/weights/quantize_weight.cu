// Quantizes strided weights of SOURCE_T to plain codes [matrices][N][K], scales and zero points [matrices][N][groups],
// bit for bit as pycublaslt/quant/rounding.py does, which explains the search over TRIALS scales. A team of threads
// takes a group. A value that is not finite makes its scale infinite. A CALIBRATED search sums floats, so its bits may
// differ.
#include "common/runs.cuh"
#include "ptx/pdl.cuh"
#include "weights/packed_weight.cuh"

constexpr u32 THREADS = 256, TEAM = GROUP == 16 ? 16 : 32;
constexpr float TOP = (1 << CODE_BITS) - 1;
constexpr float STEPS = ZERO_POINTS ? TOP : Code::LARGEST;
constexpr float MOST_PARTS = 8192;
#ifdef CODE_TABLE
constexpr bool IS_TABLE = true;
#else
constexpr bool IS_TABLE = false;
#endif
#if CALIBRATED
using Cost = float;
#else
using Cost = u64;
#endif

struct Arguments {
  const char* source;
  u8* codes;
  SCALE_T* scales;
  u8* zeros;
  const float* emphasis;
  double alpha, beta;
  double first_steps, more_steps;
  i64 matrix_step, row_step, column_step, matrices, n, k, groups;
};

// To nearest, or upwards where a subnormal scale would be so coarse that it clipped the group.
DEVICE float rounded_scale(float exact) {
  SCALE_T scale = round_to<SCALE_T>(exact);
  if (float(scale) < exact * (1 - 0x1p-7f)) {
    u32 bits = 0;
    memcpy(&bits, &scale, sizeof(scale));
    ++bits;
    memcpy(&scale, &bits, sizeof(scale));
  }
  return float(scale);
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_weight(const __grid_constant__ Arguments args) {
  const u64 group = (u64(blockIdx.x) * THREADS + threadIdx.x) / TEAM;
  const i64 row = group / args.groups, start = (group - row * args.groups) * GROUP;
  const i64 matrix = row / args.n;
  const bool exists = matrix < args.matrices;
  const char* const source = args.source + matrix * args.matrix_step + (row - matrix * args.n) * args.row_step;
  const float* const emphasis = args.emphasis + matrix * args.k;
  const int first = start + threadIdx.x % TEAM, end = !exists ? 0 : GROUP ? min(start + GROUP, args.k) : args.k;
  const auto value = [&](int column) {
    return widen<float>(read_element<SOURCE_T>(source + column * args.column_step));
  };
  wait_for_previous_kernel();

  float above = 0, below = 0;  // how far the values reach from zero; infinite for a NaN
  for (int column = first; column < end; column += TEAM) {
    const float x = value(column);
    above = x != x ? __int_as_float(0x7f800000) : x > above ? x : above;
    below = -x > below ? -x : below;
  }
  UNROLL
  for (u32 distance = TEAM / 2; distance; distance /= 2) {
    above = max(above, __shfl_xor_sync(~0u, above, distance));
    below = max(below, __shfl_xor_sync(~0u, below, distance));
  }
  const auto scale_for = [&](float steps) {
    return rounded_scale(ZERO_POINTS ? above / steps + below / steps : max(above, below) / steps);
  };
  const float plain = scale_for(STEPS);
  float best = plain, zero = ZERO_POINTS ? min(rintf(below / (plain ? plain : 1)), TOP) : Code::FIXED_ZERO;

  const auto cost_of = [&](float scale, float zero) {
    Cost cost = 0;
    for (int column = first; column < end; column += TEAM) {
      const float steps = value(column) / scale, error = abs(steps - Code::value(Code::encode(steps, zero), zero));
      const float weighted = error * (abs(scale) / plain) * emphasis[column];
      const u32 parts = rintf(min(weighted, MOST_PARTS));
      cost += CALIBRATED ? Cost(weighted * weighted) : Cost(u64(parts * parts) * parts);
    }
    UNROLL
    for (u32 distance = TEAM / 2; distance; distance /= 2) cost += __shfl_xor_sync(~0u, cost, distance);
    return cost;
  };
  Cost least = TRIALS ? cost_of(best, zero) : 0;
  for (int trial = 0; trial < TRIALS; ++trial) {
    float tried = scale_for(args.first_steps + trial * args.more_steps), tried_zero = Code::FIXED_ZERO;
    if (ZERO_POINTS) tried_zero = min(max(rintf((below / tried - above / tried + TOP) / 2), 0.0f), TOP);
    if (!ZERO_POINTS && Code::IS_INTEGER && above > below) tried = -tried;
    if (CALIBRATED && IS_TABLE && below > above) tried = -tried;
    const Cost cost = cost_of(tried, tried_zero);
    if (cost < least && tried && plain && isfinite(tried) && isfinite(plain))
      best = tried, zero = tried_zero, least = cost;
  }

  if (threadIdx.x % TEAM == 0 && exists) {
    args.scales[group] = round_to<SCALE_T>(best);
    if (ZERO_POINTS) args.zeros[group] = zero;
  }
  const float scale = best ? best : 1;
  for (int column = first; column < end; column += TEAM)
    args.codes[row * args.k + column] = Code::encode(value(column) / scale, zero);
}
