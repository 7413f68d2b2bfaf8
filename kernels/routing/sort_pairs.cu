// Sorts the pairs of a token and one of its experts by expert, stably. A block takes one expert and reads all the ids,
// so blocks need nothing of each other. Each of its warps takes a stretch of the pairs.
//
// It writes each expert's end in OFFSETS, each sorted row's token in SOURCES, and each pair's sorted row in PLACES. An
// id that names no expert gets no row, and the place -1.
#include "common/indices.cuh"
#include "ptx/pdl.cuh"

constexpr u32 TOGETHER = 8;  // loads in flight

struct Arguments {
  const char* ids;
  int *offsets, *sources, *places;
  double alpha, beta;
  i64 pairs, top_k, token_step, slot_step, words;
};

extern "C" __global__ void __launch_bounds__(1024) sort_pairs(const __grid_constant__ Arguments args) {
  __shared__ u32 lower_in[32], own_in[32];
  const u32 expert = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const u32 pairs = args.pairs, top_k = args.top_k, stretch = (pairs + blockDim.x - 1) / blockDim.x * 32;
  const u32 first = warp * stretch, last = min(first + stretch, pairs);
  const bool is_flat = args.token_step == top_k * args.slot_step;
  const bool is_plain = is_flat && args.slot_step == 4 * args.words;
  // A lane's ids in TOGETHER rounds of the warp. One that names no expert, or is past the stretch, is above them all.
  const auto read_ids = [&](u32 start, u32(&ids)[TOGETHER]) {
    u64 wide[TOGETHER];
    const auto read_plain = [&](u32 words) {  // with a constant, each address is an offset in the instruction
      const char* const from = args.ids + u64(start + lane) * 4 * words;
      UNROLL
      for (u32 i = 0; i < TOGETHER; ++i) wide[i] = read_index(from + 128 * words * i, words);
    };
    if (is_plain && start + 32 * TOGETHER <= last) {
      args.words == 1 ? read_plain(1) : read_plain(2);
    } else {
      UNROLL
      for (u32 i = 0; i < TOGETHER; ++i) {
        const u32 pair = start + 32 * i + lane;
        const i64 at = is_flat ? pair * args.slot_step : pair / top_k * args.token_step + pair % top_k * args.slot_step;
        wide[i] = pair < last ? read_index(args.ids + at, args.words) : -1;
      }
    }
    UNROLL
    for (u32 i = 0; i < TOGETHER; ++i) ids[i] = min(wide[i], u64(gridDim.x));
  };
  wait_for_previous_kernel();
  release_next_kernel();

  u32 lower = 0, own = 0, ids[TOGETHER];
  for (u32 start = first; start < last; start += 32 * TOGETHER) {
    read_ids(start, ids);
    UNROLL
    for (u32 i = 0; i < TOGETHER; ++i) {
      const u32 pair = start + 32 * i + lane;
      lower += ids[i] < expert, own += ids[i] == expert;
      if (expert == 0 && pair < last && ids[i] == gridDim.x) args.places[pair] = -1;
    }
  }
  lower = warp_sum(lower), own = warp_sum(own);
  if (lane == 0) lower_in[warp] = lower, own_in[warp] = own;
  __syncthreads();
  u32 row = warp_sum(lane < warps ? lower_in[lane] + (lane < warp ? own_in[lane] : 0) : 0);
  if (warp == warps - 1 && lane == 0) args.offsets[expert] = row + own;

  for (u32 start = first; start < last && own; start += 32 * TOGETHER) {
    if (stretch > 32 * TOGETHER) read_ids(start, ids);
    UNROLL
    for (u32 i = 0; i < TOGETHER; ++i) {
      const u32 pair = start + 32 * i + lane, found = __ballot_sync(~0u, ids[i] == expert);
      if (!found) continue;
      if (found >> lane & 1) {
        const u32 place = row + __popc(found & ((1u << lane) - 1));
        args.places[pair] = place, args.sources[place] = pair / top_k;
      }
      row += __popc(found), own -= __popc(found);
    }
  }
}
