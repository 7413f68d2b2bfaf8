// Quantizes a matrix by the largest magnitude of each row, or of each block of 1 or 128 rows by 128 columns.
// The codes may be larger than the source, and are then padded with zeros.
//
// A team of threads takes a tile: a row, a square block, or RUNS flat blocks side by side, one in each of a thread's
// runs. Further settings:
//   BLOCK_ROWS   0 for whole rows, 1 or 128
//   RUNS         for each thread
//   INTERLEAVED  1 orders aligned rows as a quantized weight's 8-bit codes are; a team then has two threads or more
//   RELEASES     1 if the next kernel is known to wait before it reads the results
#include "ptx/pdl.cuh"
#include "steps/dynamic_scale.cuh"

constexpr int MOST_THREADS = 512, TILE_ROWS = BLOCK_ROWS ? BLOCK_ROWS : 1, BLOCK_COLUMNS = 128;
enum Role { SOURCE, CODES, SCALES, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 tile_columns;
  i64 tiles_across, tiles;  // in a row, and in the whole batch
  i64 team;                 // threads for a tile: a power of two up to 32, or the whole block
  Matrix matrix[ROLES];
};

DEVICE u32 team_max(u32 value, u32 team) {
  if (sizeof(SOURCE_T) == 2) value = max(value & 0xffff, value >> 16);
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

// The part of a tile that lies inside one array.
struct Tile {
  char* origin;
  i64 row_step, column_step;
  int rows, columns;

  DEVICE Tile(const Arguments& args, Role role, int element_bytes, i64 batch, i64 row, i64 column, bool exists) {
    const Matrix& matrix = args.matrix[role];
    row_step = matrix.row, column_step = VECTORIZED ? element_bytes : matrix.column;
    origin = args.base[role] + batch * matrix.batch + row * row_step + column * column_step;
    rows = min(matrix.rows - row, i64(TILE_ROWS));
    columns = exists && rows > 0 ? min(matrix.columns - column, args.tile_columns) : 0;
  }
  DEVICE static int row_of(u32 run) { return TILE_ROWS > 1 ? run * RUN / BLOCK_COLUMNS : 0; }
  DEVICE static int column_of(u32 run) { return TILE_ROWS > 1 ? run * RUN % BLOCK_COLUMNS : run * RUN; }
  DEVICE char* start(u32 run) const { return origin + row_of(run) * row_step + column_of(run) * column_step; }
  DEVICE int length(u32 run) const { return TILE_ROWS == 1 || row_of(run) < rows ? columns - column_of(run) : 0; }
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 2) quantize_tiles(const __grid_constant__ Arguments args) {
  const Matrix& scales = args.matrix[SCALES];
  const u32 team = BLOCK_ROWS == 1 ? BLOCK_COLUMNS / RUN : args.team, member = threadIdx.x % team, span = RUNS * team;
  const u64 tile = u64(blockIdx.x) * (blockDim.x / team) + threadIdx.x / team;
  const u64 line = BLOCK_ROWS ? tile / args.tiles_across : tile;
  const i64 across = BLOCK_ROWS ? tile - line * args.tiles_across : 0, batch = line / scales.rows;
  const i64 down = line - batch * scales.rows, row = down * TILE_ROWS, column = across * args.tile_columns;
  const bool exists = tile < args.tiles;
  const Tile source(args, SOURCE, sizeof(SOURCE_T), batch, row, column, exists);
  const Tile codes(args, CODES, 1, batch, row, column, exists);

  Raw raws[RUNS];
  const auto load = [&](u32 first) {
    UNROLL
    for (int r = 0; r < RUNS; ++r)
      raws[r] = read_run(source.start(first + r * team), source.column_step, source.length(first + r * team));
  };
  const auto largest_in = [&](int r, u32 largest) {
    UNROLL
    for (int i = 0; i < Raw::WORDS; ++i) largest = larger(largest, raws[r].words[i]);
    return largest;
  };
  const auto store = [&](u32 first, int r, float inverse) {
    float values[1][RUN];
    raws[r].unpack(values[0]);
    UNROLL
    for (int i = 0; i < RUN; ++i) values[0][i] *= inverse;
    const u32 run = first + r * team;
    if (INTERLEAVED) write_interleaved<CODES_T>(codes.start(run), codes.length(run), values[0]);
    else write_run(codes.start(run), codes.length(run), values);
  };
  wait_for_previous_kernel();
  if (RELEASES) release_next_kernel();

  if (BLOCK_ROWS == 1) {
    load(member);
    u32 own = 0;  // member r works out the scale of block r
    UNROLL
    for (int r = 0; r < RUNS; ++r) {
      const u32 largest = team_max(largest_in(r, 0), team);
      if (member == r) own = largest;
    }
    const float scale = scale_for(own), inverse = 1 / scale;
    if (int(member) * BLOCK_COLUMNS < codes.columns)
      *scale_address(args.base[SCALES], scales, batch, down, across * RUNS + member) = scale;
    UNROLL
    for (int r = 0; r < RUNS; ++r) store(member, r, __shfl_sync(~0u, inverse, r, team));
    return;
  }

  // The first chunk is read last and stays in registers. Most tiles have no other; others come from L2 again.
  const u32 chunks = (TILE_ROWS * u32(args.tile_columns) + span * RUN - 1) / (span * RUN);
  u32 largest = 0, chunk = chunks;
  NO_UNROLL
  do {
    load(--chunk * span + member);
    UNROLL
    for (int r = 0; r < RUNS; ++r) largest = largest_in(r, largest);
  } while (chunk);
  const float scale = scale_for(team_max(largest, team)), inverse = 1 / scale;
  if (exists && member == 0) *scale_address(args.base[SCALES], scales, batch, down, across) = scale;
  NO_UNROLL
  while (true) {
    UNROLL
    for (int r = 0; r < RUNS; ++r) store(chunk * span + member, r, inverse);
    if (++chunk == chunks) break;
    load(chunk * span + member);
  }
}
