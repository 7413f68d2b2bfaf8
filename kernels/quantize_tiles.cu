// Quantizes each tile of a matrix by its own largest magnitude. A tile is a row, or a block of 1 or 128 rows by 128.
// The codes may be larger than the source, and are then padded with zeros. Further setting: TILE_ROWS.
#include "dynamic_scale.cuh"

constexpr int MOST_THREADS = 512, RUNS = 4;

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 tile_columns;
  i64 tiles;  // in the whole batch
  i64 team;   // threads for a tile: a power of two up to 32, or the whole block
  Matrix matrix[ROLES];
};

DEVICE u32 team_max(u32 value, u32 team) {
  if (team <= 32) {
    for (u32 distance = team / 2; distance; distance /= 2) value = max(value, __shfl_xor_sync(~0u, value, distance));
    return value;
  }
  __shared__ u32 of_warp[MOST_THREADS / 32];
  value = warp_max(value);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_max(threadIdx.x % 32 < team / 32 ? of_warp[threadIdx.x % 32] : 0);
}

// A thread's part of one tile, in one array.
struct Share {
  char* origin;
  int rows, columns;  // of the tile that lie inside the array

  DEVICE Share(const Arguments& args, Role role, i64 batch, i64 row, i64 column, bool exists) {
    const Matrix& matrix = args.matrix[role];
    origin = args.base[role] + batch * matrix.batch + row * matrix.row + column * matrix.column;
    rows = min(matrix.rows - row, i64(TILE_ROWS));
    columns = exists && rows > 0 ? min(matrix.columns - column, args.tile_columns) : 0;
  }

  template <class T> DEVICE Runs<T, RUNS> runs(const Arguments& args, Role role, int first_run) const {
    const Matrix& matrix = args.matrix[role];
    Runs<T, RUNS> runs;
    runs.step = matrix.column;
    runs.packable = matrix.packable;
    UNROLL for (int r = 0; r < RUNS; ++r) {
      const u32 at = (first_run + r * int(args.team)) * RUN;
      const int row = TILE_ROWS > 1 ? at / 128 : 0, column = TILE_ROWS > 1 ? at % 128 : at;
      runs.start[r] = origin + row * matrix.row + column * matrix.column;
      runs.length[r] = TILE_ROWS == 1 || row < rows ? max(0, min(columns - column, RUN)) : 0;
    }
    return runs;
  }
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 2) quantize_tiles(const __grid_constant__ Arguments args) {
  const Matrix& scales = args.matrix[SCALES];
  const u32 team = args.team, member = threadIdx.x % team, span = RUNS * team;
  const u32 chunks = (TILE_ROWS * u32(args.tile_columns) + span * RUN - 1) / (span * RUN);
  const u64 tile = u64(blockIdx.x) * (blockDim.x / team) + threadIdx.x / team, line = tile / scales.columns;
  const i64 across = tile - line * scales.columns, batch = line / scales.rows, down = line - batch * scales.rows;
  const bool exists = tile < args.tiles;
  const Share source(args, SOURCE, batch, down * TILE_ROWS, across * args.tile_columns, exists);
  const Share codes(args, CODES, batch, down * TILE_ROWS, across * args.tile_columns, exists);
  float* const scale_at = scale_address(args.base[SCALES], scales, batch, down, across);

  float values[RUNS][RUN];
  const auto load = [&](u32 chunk) { source.runs<SOURCE_T>(args, SOURCE, chunk * span + member).load(values); };
  wait_for_previous_kernel();

  // The first chunk is read last and stays in registers. Most tiles have no other; others come from L2 again.
  u32 largest = 0, chunk = chunks;
  _Pragma("unroll 1") do {
    load(--chunk);
    UNROLL for (int r = 0; r < RUNS; ++r)
      UNROLL for (int i = 0; i < RUN; ++i) largest = max(largest, magnitude_bits(values[r][i]));
  } while (chunk);
  const float scale = scale_for(team_max(largest, team)), inverse = 1 / scale;
  if (exists && member == 0) *scale_at = scale;

  _Pragma("unroll 1") while (true) {
    UNROLL for (int r = 0; r < RUNS; ++r)
      UNROLL for (int i = 0; i < RUN; ++i) values[r][i] *= inverse;
    codes.runs<CODES_T>(args, CODES, chunk * span + member).store(values);
    if (++chunk == chunks) break;
    load(chunk);
  }
}
