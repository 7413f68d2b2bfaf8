// Rounds a panel of up to 128 columns from the last to the first, as pycublaslt/quant/panels.py does on the CPU. Each
// column's error moves the aims of the columns before it. A warp takes a row, and keeps its panel in registers.
// Without aims the panels are independent, and one launch takes all of them.
#include "weights/packed_weight.cuh"

constexpr int THREADS = 128, PARTS = 4, PANEL = 32 * PARTS;

// All arrays are dense. The columns of the first four are in the order of rounding.
struct Arguments {
  const float* aims;      // [n][width], or null to round each weight to its nearest code
  float* errors;          // [n][k]; a column holds its weights until it is rounded
  float* misses;          // [n][k]; each column's final aim, less its code's value
  const float* feedback;  // [k][k]; only the part below the diagonal is read
  const int* order;       // each column's place in the weight
  const float* scales;    // [n][groups]
  const float* zeros;     // [n][groups]
  u8* codes;              // [n][k]
  double alpha, beta;
  i64 n, k, groups, start, panels;
};

extern "C" __global__ void __launch_bounds__(THREADS) round_columns(const __grid_constant__ Arguments args) {
  const i64 warp = i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  const i64 row = warp / args.panels, first = args.start + warp % args.panels * PANEL;
  const int lane = threadIdx.x % 32, width = min(i64(PANEL), args.k - first);
  if (row >= args.n) return;
  float* const errors = args.errors + row * args.k + first;

  float aims[PARTS];
  UNROLL
  for (int part = 0; part < PARTS; ++part) {
    const int column = 32 * part + lane;
    aims[part] = column >= width ? 0 : args.aims ? args.aims[row * width + column] : errors[column];
  }

  UNROLL
  for (int part = PARTS - 1; part >= 0; --part) {
    if (32 * part >= width) continue;
    const int column = min(32 * part + lane, width - 1), place = args.order[first + column];
    const i64 group = row * args.groups + (GROUP ? place / max(GROUP, 1) : 0);
    const float weight = errors[column], scale = args.scales[group], zero = args.zeros[group];
    const auto nearest = [&] { return Code::encode(aims[part] / (scale ? scale : 1), zero); };
    const auto error_of = [&](u32 code) { return weight - Code::value(code, zero) * scale; };

    // A lane's aim is final once its turn has come, since only the columns after it move it.
    for (int turn = args.aims ? min(31, width - 1 - 32 * part) : -1; turn >= 0; --turn) {
      const float error = __shfl_sync(~0u, error_of(nearest()), turn);
      const float* shares = args.feedback + (first + 32 * part + turn) * args.k + first + lane;
      UNROLL
      for (int earlier = 0; earlier <= part; ++earlier)
        if (earlier < part || lane < turn) aims[earlier] += error * shares[32 * earlier];
    }
    __syncwarp();  // lanes beyond the panel have read its last weight
    if (32 * part + lane < width) {
      const u32 code = nearest();
      errors[column] = error_of(code);
      args.misses[row * args.k + first + column] = aims[part] - Code::value(code, zero) * scale;
      args.codes[row * args.k + place] = code;
    }
  }
}
