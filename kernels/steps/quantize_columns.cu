// Quantizes each column of a matrix by its own largest magnitude, and writes the codes transposed: what FP8 tensor
// cores need of an operand whose summed axis is not the contiguous one. The codes may be padded with zeros.
//
// A cluster takes a panel of columns and reads it twice; sharing it keeps the panels in flight few enough for L2.
// Without clusters, one block does. A thread transposes DEPTH rows of one run in registers.
// Settings: PANEL, its columns; and STASH, for vectorized 16-bit values, with which a thread's first rows wait in
// shared memory and are read only once.
#include "common/shared_memory.cuh"
#include "ptx/pdl.cuh"
#include "steps/dynamic_scale.cuh"

constexpr int THREADS = 256, LANES = PANEL / RUN, DEPTH = RUN * (VECTORIZED && sizeof(SOURCE_T) == 2 ? 2 : 1);
constexpr int PER_WORD = 4 / sizeof(SOURCE_T);
enum Role { SOURCE, CODES, SCALES, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 panels;   // in one matrix of the batch
  i64 cluster;  // blocks for each
  Matrix matrix[ROLES];
};

// A narrow panel has half of each line of L2. A miss fetches all of it, for the cluster that has the other half.
DEVICE Raw read_with_line(const char* from, bool inside) {
  Raw raw = {};
  if (inside)
    asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(raw.words[0]), "=r"(raw.words[1]), "=r"(raw.words[2]), "=r"(raw.words[3])
                 : "l"(from));
  return raw;
}

DEVICE void copy_with_line(u32 to, const char* from, bool inside) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(to), "l"(from), "r"(inside ? 16 : 0)
               : "memory");
}

// The largest of one shared word over the cluster's blocks. No block leaves while another may read it.
DEVICE u32 cluster_max(const u32* word, u32 blocks) {
#if __CUDA_ARCH__ >= 900
  if (blocks > 1) {
    u32 largest = 0;
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    for (u32 rank = 0; rank < blocks && threadIdx.x < PANEL; ++rank) {
      u32 theirs;
      asm volatile("{.reg .b32 at; mapa.shared::cluster.u32 at, %1, %2; ld.shared::cluster.u32 %0, [at];}"
                   : "=r"(theirs)
                   : "r"(u32(__cvta_generic_to_shared(word))), "r"(rank)
                   : "memory");
      largest = max(largest, theirs);
    }
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    return largest;
  }
#endif
  __syncthreads();
  return *word;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) quantize_columns(const __grid_constant__ Arguments args) {
  __shared__ u32 block_largest[PANEL];
  __shared__ float inverses[PANEL];
  const Matrix &source = args.matrix[SOURCE], &codes = args.matrix[CODES], &scales = args.matrix[SCALES];
  const u32 cluster = args.cluster, rank = blockIdx.x % cluster, panel = blockIdx.x / cluster,
            lane = threadIdx.x % LANES;
  const u32 batch = panel / u32(args.panels);
  const i64 first_column = (panel - batch * args.panels) * PANEL, column = first_column + lane * RUN;
  const int first_row = (rank * THREADS + threadIdx.x) / LANES * DEPTH, step = cluster * THREADS / LANES * DEPTH;
  const int width = min(source.columns - column, i64(RUN)), rows = source.rows, padded_rows = codes.columns;
  char* const from = args.base[SOURCE] + batch * source.batch + column * source.column;
  char* const to = args.base[CODES] + batch * codes.batch + column * codes.row;

  Raw raws[DEPTH];
  const auto load = [&](int row) {
    UNROLL
    for (int r = 0; r < DEPTH; ++r) {
      char* const run = from + (row + r) * source.row;
      const int length = row + r < rows ? width : 0;
      if constexpr (STASH) raws[r] = read_with_line(run, length > 0);
      else raws[r] = read_run(run, source.column, length);
    }
  };
  if (threadIdx.x < PANEL) block_largest[threadIdx.x] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  u32 largest[Raw::WORDS] = {};
  int row = first_row - step;
  const bool stashes = STASH && first_row + step < padded_rows;
  const auto stash = [](int r) -> u32 { return (r * THREADS + threadIdx.x) * sizeof(Raw); };
  if (stashes) {
    row = first_row;
    UNROLL
    for (int r = 0; r < DEPTH; ++r) {
      const bool inside = row + r < rows && width > 0;
      copy_with_line(shared_address(stash(r)), inside ? from + (row + r) * source.row : args.base[SOURCE], inside);
    }
  }
  NO_UNROLL
  while (row + step < padded_rows) {
    load(row += step);
    UNROLL
    for (int r = 0; r < DEPTH; ++r) {
      UNROLL
      for (int i = 0; i < Raw::WORDS; ++i) largest[i] = larger(largest[i], raws[r].words[i]);
    }
  }
  if (stashes) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    UNROLL
    for (int r = 0; r < DEPTH; ++r) {
      const Raw raw = shared_at<Raw>(stash(r));
      UNROLL
      for (int i = 0; i < Raw::WORDS; ++i) largest[i] = larger(largest[i], raw.words[i]);
    }
  }
  UNROLL
  for (int i = 0; i < RUN; ++i) {
    u32& word = largest[i / PER_WORD];
    if (i % PER_WORD == 0) {
      UNROLL
      for (int distance = 16; distance >= LANES; distance /= 2)
        word = larger(word, __shfl_xor_sync(~0u, word, distance));
    }
    if (threadIdx.x % 32 < LANES)
      atomicMax(block_largest + lane * RUN + i, PER_WORD == 1 ? word : word >> i % 2 * 16 & 0xffff);
  }
  const u32 of_column = cluster_max(block_largest + threadIdx.x % PANEL, cluster);
  if (threadIdx.x < PANEL) {
    const float scale = scale_for(of_column);
    inverses[threadIdx.x] = 1 / scale;
    if (rank == 0 && first_column + threadIdx.x < scales.rows)
      *scale_address(args.base[SCALES], scales, batch, first_column + threadIdx.x, 0) = scale;
  }
  __syncthreads();

  // Backwards: the last rows are still in registers, and those before them likeliest to be in L2.
  NO_UNROLL
  while (row >= first_row) {
    UNROLL
    for (int i = 0; i < RUN; ++i) {
      const float inverse = inverses[lane * RUN + i];
      float line[DEPTH / RUN][1][RUN];
      UNROLL
      for (int r = 0; r < DEPTH; ++r) {
        float values[RUN];
        raws[r].unpack(values);
        line[r / RUN][0][r % RUN] = values[i] * inverse;
      }
      if (column + i >= codes.rows) break;
      if constexpr (DEPTH == RUN) {
        write_run(to + i * codes.row + row, padded_rows - row, line[0]);
      } else {
        Vector<CODES_T> low, high;
        low.pack(line[0][0]), high.pack(line[DEPTH / RUN - 1][0]);
        const uint4 words = {low.words[0], low.words[1], high.words[0], high.words[1]};
        __stcs(reinterpret_cast<uint4*>(to + i * codes.row + row), words);  // L2 keeps the source rather than these
      }
    }
    if ((row -= step) == first_row && stashes) {
      UNROLL
      for (int r = 0; r < DEPTH; ++r) raws[r] = shared_at<Raw>(stash(r));
    } else if (row >= first_row) load(row);
  }
}
