// out = epilogue(norm(x[M, K]) @ weight[N, K].T) for up to MAX_ROWS rows, with float32 sums in a fixed order. The rows
// of x and of a dense weight, and the gain, are aligned to 16 bytes, and K is a multiple of 8. The headers list the
// settings.
//
// Grid: ceil(N / (16 * SLABS * WARPS_N)) * SPLIT blocks.
#include "decode/copies.cuh"
#include "decode/multiply.cuh"
#include "decode/norm.cuh"
#include "decode/reduce.cuh"
#include "gemm/epilogue.cuh"
#include "ptx/pdl.cuh"

struct Arguments {
  const u8 *x, *gain, *codes, *scales, *zeros;
  const float* factors;
  EpiloguePointers pointers;
  double alpha, beta;
  NormOptions norm;
  u32 m, n, k, x_row_bytes;
  u32 activation, weight_row_bytes;
  EpilogueSteps steps;

  DEVICE Epilogue epilogue() const { return {pointers, steps, n}; }
};

// The results of one quad. Their inputs are loaded before the main loop, which hides the latency.
struct Results {
  Column columns[2];
  Quad<(MAX_ROWS > 1 ? 2 : 1)> quad;

  DEVICE void load(const Arguments& args, uint2 corner) {
    UNROLL
    for (u32 half = 0; half < 2; ++half)
      columns[half] = args.epilogue().column<FACTORS>(args.factors, 0, corner.y + 8 * half, half);
    quad = {args.epilogue(), corner.x, args.m, corner.y};
  }

  DEVICE void store(const Arguments& args, uint2 corner, float4 sum) const {
    const auto z = [&](u32 half, float own) { return columns[half].z(own * Code::GAIN, args.alpha); };
    quad.store(args.epilogue(), args.activation, corner.x, args.m, corner.y,
               {{z(0, sum.x), z(0, sum.y)}, {z(1, sum.z), z(1, sum.w)}});
  }
};

DEVICE u32 first_slab_of(u32 block) { return block / SPLIT * WARPS_N * SLABS; }

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) CLUSTER_OF_SPLIT
    decode(const __grid_constant__ Arguments args) {
  // The broadcast tells the compiler that all that follows from the warp's index is uniform.
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  __builtin_assume(warp < WARPS);
  const u32 team = warp / WARPS_N, member = warp % WARPS_N;
  const u32 rank = blockIdx.x % SPLIT;
  const u32 chunks = ceil_div(args.k, CHUNK), first_chunk = chunks * rank / SPLIT + team;
  const u32 turns = (chunks * (rank + 1) / SPLIT + TEAMS - 1 - first_chunk) / TEAMS;
  const u32 w_ring = warp * W_RING, x_ring = NORMED ? NORMED_X_AT + team * X_SLOT : X_RINGS_AT + team * SLOTS * X_SLOT;

  // Only a quantized weight is read ahead of the wait: the host has seen its writers finish.
  const Slabs slabs(first_slab_of(blockIdx.x) + member * SLABS, args.n);
#if CODE_BITS == 16
  DenseStream weights(args.codes, args.weight_row_bytes, args.n, args.k, slabs.first, first_chunk, w_ring, lane);
  weights.prefetch(min(turns, EARLY));
#else
  WeightStream weights(args.codes, args.scales, args.zeros, slabs, chunks, first_chunk, w_ring, lane);
  UNROLL
  for (u32 turn = 0; turn < EARLY; ++turn)
    if (turn < turns) weights.next();
#endif
  Operands operands;
  operands.lane = lane;
  operands.aim_at_x(x_ring, args.m);
  if (ZERO_POINTS && !GROUP) {
    UNROLL
    for (u32 s = 0; s < SLABS; ++s)
      operands.row_zeros[s] =
          reinterpret_cast<const u16*>(args.zeros)[min(slabs.first + s, slabs.count - 1) * 8 + lane / 4];
  }
  open_inbox(rank);
  ActivationStream activations(args.x, args.m, args.k, args.x_row_bytes, first_chunk, x_ring, member * 32 + lane);
  const NormedRows<GAIN_T> normed{args.x, args.gain, args.m, args.k, args.x_row_bytes, args.norm};
  if constexpr (NORMED) normed.prefetch_gain();
  // Or ptxas reads slow special registers for these again in the last steps, which the next kernel is waiting for.
  const u32 base = __shfl_sync(~0u, shared_address(0), 0), block = __shfl_sync(~0u, blockIdx.x, 0);

  if (!PORTABLE) {
    wait_for_previous_kernel();
    release_next_kernel();
  }
  // Copies finish in order, so all EARLY chunks must arrive before the first multiplication.
  UNROLL
  for (u32 turn = 0; turn < DEPTH; ++turn) {
    if (turn < turns) {
      if (!NORMED) activations.next(turn);
      if (DENSE || turn >= EARLY) weights.next();
    }
    commit_copies();
  }
  if constexpr (NORMED) normed.lay_out(chunks * rank / SPLIT, chunks * (rank + 1) / SPLIT, warp, lane);
  Results results[OWNER_ROUNDS];
  const auto each_owned = [&](auto work) {
    UNROLL
    for (u32 round = 0; round < OWNER_ROUNDS; ++round)
      if (const u32 i = round * THREADS + threadIdx.x; i < owned_quads(block % SPLIT))
        work(results[round], corner_of(first_slab_of(block), block % SPLIT * OWNED_QUADS + i), i);
  };
  each_owned([&](Results& quad, uint2 corner, u32) { quad.load(args, corner); });

  Sums sums = {};
  u32 slot = 0, free_slot = DEPTH;
  NO_UNROLL
  for (u32 turn = 0; turn < turns; ++turn) {
    wait_for_oldest_chunk(team);
    if (turn + DEPTH < turns) {
      if (!NORMED) activations.next(free_slot);
      weights.next();
    }
    commit_copies();
    multiply_chunk(sums, operands, w_ring + slot * W_SLOT, (NORMED ? turn * TEAMS : slot) * X_SLOT);
    free_slot = slot;
    slot = slot == DEPTH ? 0 : slot + 1;
  }

  share_sums(sums, base, block % SPLIT, w_ring, lane);
  each_owned([&](const Results& quad, uint2 corner, u32 i) { quad.store(args, corner, owned_sum(base, i)); });
}
