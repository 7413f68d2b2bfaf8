// Copies 8-bit scales into the layout of cuBLASLt's modes VEC32_UE8M0 and VEC16_UE4M3, which its manual gives under "1D
// Block Scaling Factors Layout". A block writes one tile of 128 rows and 4 columns, padded with zeros. Within it, the
// scale of row r and column c is at byte 16 (r % 32) + 4 (r / 32) + c. The tiles follow each other along a row.
// Setting: HAS_SIGN for E4M3 scales.
#include "common/runs.cuh"
#include "ptx/pdl.cuh"

constexpr int THREADS = 128;
enum Role { SOURCE, OUT, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 tiles_across;
  Matrix matrix[ROLES];
};

// cuBLASLt's UE4M3 has no sign, so a negative scale becomes NaN, which shows in the result. Minus zero becomes zero.
DEVICE u32 for_cublaslt(u8 code) { return !HAS_SIGN ? code : code > 0x80 ? 0x7f : code & 0x7f; }

extern "C" __global__ void __launch_bounds__(THREADS) tile_scales(const __grid_constant__ Arguments args) {
  const Matrix& source = args.matrix[SOURCE];
  const i64 row = blockIdx.x / args.tiles_across * THREADS + threadIdx.x % 4 * 32 + threadIdx.x / 4;
  const i64 first = blockIdx.x % args.tiles_across * 4;
  wait_for_previous_kernel();
  u32 word = 0;
  for (int i = 0; i < 4 && row < source.rows && first + i < source.columns; ++i)
    word |= for_cublaslt(args.base[SOURCE][row * source.row + (first + i) * source.column]) << 8 * i;
  reinterpret_cast<u32*>(args.base[OUT])[i64(blockIdx.x) * THREADS + threadIdx.x] = word;
}
