// The gradients of activation(gate) * up, and that result again, straight into FP8. Five parts, of which any may be
// absent: each gradient by rows in E5M2; each gradient by columns, transposed; and so the result, in E4M3.
//
// It runs twice, which moves fewer bytes than storing the values would. With MEASURES it raises LARGEST, which starts
// as zeros and has a row for each part, to the largest magnitudes. Without, it writes the codes and scales. A block
// takes a square tile, and a thread DEPTH rows of one run at a time. Further setting: ACTIVATION.
#include "common/activations.cuh"
#include "common/shared_memory.cuh"
#include "ptx/pdl.cuh"
#include "steps/dynamic_scale.cuh"

constexpr int THREADS = 256, TILE = 128, LANES = TILE / RUN, DEPTH = 4, QUADS = TILE / DEPTH;
constexpr int BY_ROWS = 2, BY_COLUMNS = 3, PARTS = BY_ROWS + BY_COLUMNS, LARGEST_E4M3 = 448;
enum Role { GATE, UP, DY, LARGEST, CODES, SCALES = CODES + PARTS, ROLES = SCALES + PARTS };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 tiles_across;
  Matrix matrix[ROLES];
};

// For each row or column of the tile: its largest magnitude, or the inverse of its scale.
template <class T> DEVICE T& of_line(int part, int line) { return shared_at<T>((part * TILE + line) * 4); }

// The codes of DEPTH rows of one column. Pairs of these words stay together, and a warp's fall in different banks.
DEVICE u32 place_of_quad(int result, int column, int quad) {
  return (PARTS * TILE + (result * TILE + column) * QUADS + (quad ^ column / RUN * 2)) * 4;
}

DEVICE char* address(const Arguments& args, int role, int row, i64 byte) {
  return args.base[role] + row * args.matrix[role].row + byte;
}

struct Tile {
  int row, column;

  // Calls `visit(part, line, index)` for the tile's rows and columns that exist, spread over the block.
  template <class Visit> DEVICE void for_lines(const Arguments& args, Visit visit) const {
    UNROLL
    for (int part = 0; part < PARTS; ++part) {
      const int line = threadIdx.x % TILE, index = (part < BY_ROWS ? row : column) + line;
      if (threadIdx.x / TILE == part % 2 && index < args.matrix[SCALES + part].rows) visit(part, line, index);
    }
  }
};

// Rounded as if they had been stored. Outside the matrix they are zeros.
DEVICE void compute(Raw (&results)[BY_COLUMNS], const Raw (&inputs)[3]) {
  float gates[RUN], ups[RUN], dy[RUN], values[BY_COLUMNS][RUN];
  inputs[GATE].unpack(gates), inputs[UP].unpack(ups), inputs[DY].unpack(dy);
  UNROLL
  for (int i = 0; i < RUN; ++i) {
    const float activated = activate(ACTIVATION, gates[i]);
    values[0][i] = dy[i] * ups[i] * slope(ACTIVATION, gates[i]);
    values[1][i] = dy[i] * activated;
    values[2][i] = activated * ups[i];
  }
  UNROLL
  for (int result = 0; result < BY_COLUMNS; ++result) results[result].pack(values[result]);
}

DEVICE void load(Raw (&inputs)[DEPTH][3], const Arguments& args, const Tile& tile, int quad, int lane) {
  UNROLL
  for (int r = 0; r < DEPTH; ++r) {
    const int row = tile.row + quad * DEPTH + r, column = tile.column + lane * RUN;
    const bool exists = row < args.matrix[GATE].rows && column < args.matrix[GATE].columns;
    UNROLL
    for (int role = GATE; role <= DY; ++role)
      inputs[r][role] = read_run(address(args, role, row, 2ll * column), 2, exists);
  }
}

DEVICE void measure(const Arguments& args, const Tile& tile, int lane) {
  for (int i = threadIdx.x; i < PARTS * TILE; i += THREADS) of_line<u32>(0, i) = 0;
  __syncthreads();
  u32 of_columns[BY_COLUMNS][Raw::WORDS] = {};
  NO_UNROLL
  for (int quad = threadIdx.x / LANES; quad < QUADS; quad += THREADS / LANES) {
    Raw inputs[DEPTH][3], results[BY_COLUMNS];
    load(inputs, args, tile, quad, lane);
    UNROLL
    for (int r = 0; r < DEPTH; ++r) {
      compute(results, inputs[r]);
      u32 of_row[BY_COLUMNS] = {};
      UNROLL
      for (int i = 0; i < BY_COLUMNS * Raw::WORDS; ++i) {
        const int result = i / Raw::WORDS, word = i % Raw::WORDS;
        of_columns[result][word] = larger(of_columns[result][word], results[result].words[word]);
        of_row[result] = larger(of_row[result], results[result].words[word]);
      }
      u32 both = larger(__byte_perm(of_row[0], of_row[1], 0x5410), __byte_perm(of_row[0], of_row[1], 0x7632));
      UNROLL
      for (int distance = LANES / 2; distance; distance /= 2) both = larger(both, __shfl_xor_sync(~0u, both, distance));
      if (lane < BY_ROWS) of_line<u32>(lane, quad * DEPTH + r) = both >> 16 * lane & 0xffff;
    }
  }
  UNROLL
  for (int i = 0; i < BY_COLUMNS * Raw::WORDS; ++i) {  // each half of a warp then takes one half of the word
    const int result = i / Raw::WORDS, word = i % Raw::WORDS, half = threadIdx.x / LANES % 2;
    const u32 both = larger(of_columns[result][word], __shfl_xor_sync(~0u, of_columns[result][word], LANES));
    atomicMax(&of_line<u32>(BY_ROWS + result, lane * RUN + 2 * word + half), both >> 16 * half & 0xffff);
  }
  __syncthreads();
  tile.for_lines(args, [&](int part, int line, int index) {
    atomicMax(reinterpret_cast<u32*>(address(args, LARGEST, part, 0)) + index, of_line<u32>(part, line));
  });
}

template <class Code> DEVICE Vector<Code> codes_of(const Raw& raw, const float* inverses, int step) {
  float values[RUN];
  raw.unpack(values);
  UNROLL
  for (int i = 0; i < RUN; ++i) values[i] *= inverses[i * step];
  Vector<Code> codes;
  codes.pack(values);
  return codes;
}

// Transposes the 4 x 4 bytes in each half of DEPTH runs.
template <class Code> DEVICE void stage(const Vector<Code> (&rows)[DEPTH], int result, int quad, int lane) {
  UNROLL
  for (int i = 0; i < RUN; ++i) {
    const u32 pick = i % 4 < 2 ? 0x5140 : 0x7362;
    const u32 upper = __byte_perm(rows[0].words[i / 4], rows[1].words[i / 4], pick);
    const u32 lower = __byte_perm(rows[2].words[i / 4], rows[3].words[i / 4], pick);
    shared_at<u32>(place_of_quad(result, lane * RUN + i, quad)) = __byte_perm(upper, lower, i % 2 ? 0x7632 : 0x5410);
  }
}

DEVICE void quantize(const Arguments& args, const Tile& tile, int lane) {
  for (int i = threadIdx.x; i < PARTS * TILE; i += THREADS) of_line<float>(0, i) = 0;
  __syncthreads();
  tile.for_lines(args, [&](int part, int line, int index) {
    const u32 largest = reinterpret_cast<const u32*>(address(args, LARGEST, part, 0))[index];
    const float scale = scale_for(largest, part == PARTS - 1 ? LARGEST_E4M3 : LARGEST_CODE);
    of_line<float>(part, line) = 1 / scale;
    if ((part < BY_ROWS ? tile.column : tile.row) == 0)
      reinterpret_cast<float*>(args.base[SCALES + part])[index] = scale;
  });
  __syncthreads();
  NO_UNROLL
  for (int quad = threadIdx.x / LANES; quad < QUADS; quad += THREADS / LANES) {
    Raw inputs[DEPTH][3], results[BY_COLUMNS];
    Vector<__nv_fp8_e5m2> gradients[BY_ROWS][DEPTH];
    Vector<__nv_fp8_e4m3> outs[DEPTH];
    load(inputs, args, tile, quad, lane);
    UNROLL
    for (int r = 0; r < DEPTH; ++r) {
      const int line = quad * DEPTH + r, row = tile.row + line, column = tile.column + lane * RUN;
      compute(results, inputs[r]);
      UNROLL
      for (int part = 0; part < BY_ROWS; ++part) {
        if (row < args.matrix[CODES + part].rows && column < args.matrix[CODES + part].columns)
          codes_of<__nv_fp8_e5m2>(results[part], &of_line<float>(part, line), 0)
              .write(address(args, CODES + part, row, column));
        gradients[part][r] = codes_of<__nv_fp8_e5m2>(results[part], &of_line<float>(BY_ROWS + part, lane * RUN), 1);
      }
      outs[r] = codes_of<__nv_fp8_e4m3>(results[2], &of_line<float>(PARTS - 1, lane * RUN), 1);
    }
    stage(gradients[0], 0, quad, lane), stage(gradients[1], 1, quad, lane), stage(outs, 2, quad, lane);
  }
  __syncthreads();
  UNROLL
  for (int result = 0; result < BY_COLUMNS; ++result) {
    const int role = CODES + BY_ROWS + result, row = tile.row + lane * RUN;
    for (int line = threadIdx.x / LANES; line < TILE; line += THREADS / LANES)
      if (tile.column + line < args.matrix[role].rows && row < args.matrix[role].columns)
        *reinterpret_cast<uint2*>(address(args, role, tile.column + line, row)) =
            shared_at<uint2>(place_of_quad(result, line, 2 * lane));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) quantize_gate(const __grid_constant__ Arguments args) {
  // The second run starts where the first ended, which is still in L2.
  const u32 index = MEASURES ? blockIdx.x : gridDim.x - 1 - blockIdx.x, across = args.tiles_across;
  const Tile tile{int(index / across * TILE), int(index % across * TILE)};
  wait_for_previous_kernel();
  if (MEASURES) measure(args, tile, threadIdx.x % LANES);
  else quantize(args, tile, threadIdx.x % LANES);
}
