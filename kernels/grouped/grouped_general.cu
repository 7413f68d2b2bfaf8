// A grouped product of any types and layouts, without tensor cores. A block takes a tile of one group, and a thread
// ROWS_EACH rows of two columns.
//
// Further settings: X_T; and SUMS_ALONG_ROWS, which is 1 if the sum runs along the rows of a quantized weight, or along
// the contiguous axis of a dense one. A dense weight has WEIGHT_T, and a quantized one its own settings and REORDERED,
// with which its column section says where each column is stored.
#include "grouped/tiles.cuh"
#include "ptx/pdl.cuh"
#include "weights/packed_weight.cuh"

constexpr u32 THREADS = 256, TILE_M = 32, TILE_N = 64, TILE_K = 32, ROWS_EACH = TILE_M / (THREADS / 32);

// For the product's column `n` and the sum's term `k`.
DEVICE REAL weight_at(const Arguments& args, u32 group, u32 n, u32 k) {
#if CODE_BITS == 16
  const char* const first = !TWO_WEIGHTS ? element_at(args, WEIGHT, n, k)
                                         : element_at(args, n / 8 % 2 ? UP_WEIGHT : WEIGHT, result_column(n), k);
  return widen<REAL>(read_element<WEIGHT_T>(first + group * args.weight_step));
#else
  const u32 row = SUMS_ALONG_ROWS ? n : k, chunks = ceil_div(SUMS_ALONG_ROWS ? args.k : args.n, CHUNK);
  u32 column = SUMS_ALONG_ROWS ? k : n;
  if (REORDERED) column = section_of<u32>(args, COLUMN_SECTION, group)[column];
  const CodePlace place(row, column, chunks);
  const u64 record = group_place(row, column, chunks);
  const u32 word = reinterpret_cast<const u32*>(args.base[WEIGHT] + group * args.weight_step)[place.word];
  const u32 zero = ZERO_POINTS ? section_of<u8>(args, ZERO_SECTION, group)[record] : Code::FIXED_ZERO;
  float value = Code::value(word >> place.bit & ((1 << CODE_BITS) - 1), zero);
  if (GROUP) value *= float(section_of<SCALE_T>(args, SCALE_SECTION, group)[record]);
  return FACTORS ? value * section_of<float>(args, FACTOR_SECTION, group)[row] : value;
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) grouped_general(const __grid_constant__ Arguments args) {
  __shared__ __align__(16) REAL x[TILE_M][TILE_K];
  __shared__ REAL weight[TILE_K][TILE_N + 1];  // a column then lies in all banks
  const uint2 place = place_of_block(args);
  wait_for_previous_kernel();
  const Tile tile = find_tile<TILE_M>(args, place.x);
  if (!tile.rows) return;

  const u32 lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * ROWS_EACH;
  const u32 first_column = place.y * TILE_N, column = lane / 8 * 16 + lane % 8;
  REAL sums[ROWS_EACH][2] = {};
  for (u32 start = 0; start < args.k && tile.group < args.groups; start += TILE_K) {
    UNROLL
    for (u32 row = first_row; row < first_row + ROWS_EACH; ++row) {
      const bool exists = row < tile.rows && start + lane < args.k;
      x[row][lane] =
          exists ? widen<REAL>(read_element<X_T>(element_at(args, X, source_of(args, tile.row + row), start + lane)))
                 : 0;
    }
    UNROLL
    for (u32 round = 0; round < TILE_N * TILE_K / THREADS; ++round) {
      const u32 i = round * THREADS + threadIdx.x;
      const u32 n = SUMS_ALONG_ROWS ? i / TILE_K : i % TILE_N, k = SUMS_ALONG_ROWS ? i % TILE_K : i / TILE_N;
      const bool exists = first_column + n < args.n && start + k < args.k;
      weight[k][n] = exists ? weight_at(args, tile.group, first_column + n, start + k) : 0;
    }
    __syncthreads();
    if (first_row < tile.rows) {
      UNROLL
      for (u32 k = 0; k < TILE_K; ++k) {
        UNROLL
        for (u32 i = 0; i < 2 * ROWS_EACH; ++i)
          sums[i / 2][i % 2] += x[first_row + i / 2][k] * weight[k][column + i % 2 * 8];
      }
    }
    __syncthreads();
  }
  const bool has_group = tile.group < args.groups;
  Column columns[2] = {};
  UNROLL
  for (u32 half = 0; half < 2; ++half)
    if (has_group) columns[half] = column_of_group<false>(args, tile.group, first_column + column + 8 * half, half);
  UNROLL
  for (u32 i = 0; i < ROWS_EACH; i += 2) {
    const auto z = [&](u32 half, u32 row) { return columns[half].z(sums[i + row][half], args.alpha); };
    finish(args, has_group, tile.row + first_row + i, tile.row + tile.rows, first_column + column,
           {{z(0, 0), z(0, 1)}, {z(1, 0), z(1, 1)}});
  }
}
