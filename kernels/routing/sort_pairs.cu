// Sorts the pairs of a token and one of its experts by expert, stably. A block takes one expert and reads all the ids,
// so blocks need nothing of each other. Each of its warps takes a stretch of the pairs.
//
// It writes each expert's end in OFFSETS, each sorted row's token in SOURCES, and each pair's sorted row in PLACES. An
// id that names no expert gets no row, and the place -1.
#include "common/indices.cuh"
#include "ptx/pdl.cuh"

struct Arguments {
  const char* ids;
  int *offsets, *sources, *places;
  double alpha, beta;
  i64 pairs, top_k, token_step, slot_step, words;
};

DEVICE u32 warp_sum(u32 value) {
  UNROLL
  for (u32 distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

extern "C" __global__ void __launch_bounds__(1024) sort_pairs(const __grid_constant__ Arguments args) {
  __shared__ u32 lower_in[32], own_in[32];
  const u32 expert = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const u32 pairs = args.pairs, top_k = args.top_k, stretch = (pairs + blockDim.x - 1) / blockDim.x * 32;
  const u32 first = warp * stretch, last = min(first + stretch, pairs);
  // Unsigned, a negative id is above every expert.
  const auto id_of = [&](u32 pair) -> u64 {
    return read_index(args.ids + pair / top_k * args.token_step + pair % top_k * args.slot_step, args.words);
  };
  wait_for_previous_kernel();

  u32 lower = 0, own = 0;
  for (u32 pair = first + lane; pair < last; pair += 32) {
    const u64 id = id_of(pair);
    lower += id < expert, own += id == expert;
    if (expert == 0 && id >= gridDim.x) args.places[pair] = -1;
  }
  lower = warp_sum(lower), own = warp_sum(own);
  if (lane == 0) lower_in[warp] = lower, own_in[warp] = own;
  __syncthreads();
  u32 row = warp_sum(lane < warps ? lower_in[lane] + (lane < warp ? own_in[lane] : 0) : 0);
  if (warp == warps - 1 && lane == 0) args.offsets[expert] = row + own;

  for (u32 start = first; start < last && own; start += 32) {
    const u32 pair = start + lane, found = __ballot_sync(~0u, pair < last && id_of(pair) == expert);
    if (found >> lane & 1) {
      const u32 place = row + __popc(found & ((1u << lane) - 1));
      args.places[pair] = place, args.sources[place] = pair / top_k;
    }
    row += __popc(found), own -= __popc(found);
  }
}
