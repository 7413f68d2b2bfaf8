// A MoE's router for a few tokens: an optional RMS norm, the logits, the TOP experts and their routing weights.
//
// A team of SPLIT blocks takes a token. Each block multiplies TILES tiles of 16 of the router's rows, and one warp of
// the team then chooses. Of equal scores the lower id wins. The router's weight is read before the wait for the
// previous kernel. The next kernel is not released early, since the experts' many small blocks would then spread
// unevenly.
//
// Settings: ELEMENT_T is the dtype, HIDDEN a multiple of 32, and SIGMOID replaces the softmax. ROUNDS rounds the logits
// to T. BIAS_T is added to the logits, and CORRECTION_T to the scores, but only for choosing. With several GROUPS of
// experts, only KEPT_GROUPS take part, which are ranked by the sum of their GROUP_TOP best scores.
#include "common/norm.cuh"
#include "common/vector.cuh"
#include "generate/exchange.cuh"
#include "generate/keys.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"

using T = ELEMENT_T;

struct Arguments {
  const T *x, *gain, *weight;
  const BIAS_T* bias;
  const CORRECTION_T* correction;
  T* normed;
  int* ids;
  SHARE_T* shares;
  Workspace workspace;
  double alpha, beta;
  NormOptions norm;
  float excluded_score, sum_eps, scale;
  u32 renormalizes;
};

constexpr u32 WARPS = 8, THREADS = 32 * WARPS, RUNS = HIDDEN / RUN, ROUNDS_OF_RUNS = (RUNS + THREADS - 1) / THREADS;
constexpr u32 TILES = (EXPERTS + 16 * SPLIT - 1) / (16 * SPLIT), EACH = (EXPERTS + 31) / 32;
constexpr u32 CHUNKS = HIDDEN / 32, BATCH = 8, BATCHES = (CHUNKS + WARPS * BATCH - 1) / (WARPS * BATCH);
constexpr u32 GROUP_SIZE = EXPERTS / GROUPS;

template <class Addend> DEVICE float element_or_zero(const Addend* from, u32 index) {
  if constexpr (present<Addend>) return float(from[min(index, EXPERTS - 1)]);
  else return 0;
}

// A warp's share of one tile: BATCH chunks of 32 columns. A lane has one run of each chunk, in two rows.
struct Weights {
  uint4 runs[BATCH][2];

  static DEVICE u32 run_of(u32 batch, u32 i) {
    return ((batch * BATCH + i) * WARPS + threadIdx.x / 32) * 4 + threadIdx.x % 4;
  }

  DEVICE void load(const T* weight, u32 tile, u32 batch) {
    UNROLL
    for (u32 i = 0; i < 2 * BATCH; ++i) {
      const u32 row = min((blockIdx.x % SPLIT * TILES + tile) * 16 + i % 2 * 8 + threadIdx.x % 32 / 4, EXPERTS - 1);
      const u32 run = run_of(batch, i / 2);
      runs[i / 2][i % 2] = run < RUNS ? reinterpret_cast<const uint4*>(weight)[row * RUNS + run] : uint4{};
    }
  }

  // Both operands take the columns in the same permuted order, which leaves the sums as they are.
  DEVICE void multiply(float* sums, const uint4* x, u32 batch) const {
    UNROLL
    for (u32 i = 0; i < BATCH; ++i) {
      const uint4 upper = runs[i][0], lower = runs[i][1], run = run_of(batch, i) < RUNS ? x[run_of(batch, i)] : uint4{};
      const u32 a[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
      const u32 b[2][2] = {{run.x, run.y}, {run.z, run.w}};
      mma(sums, a[0], b[0]), mma(sums + 4, a[1], b[1]);
    }
  }
};

DEVICE void normalize(const Arguments& args, const T* x, float (*values)[RUN], const Vector<T>* gains, Vector<T>* row) {
  __shared__ float squares[WARPS];
  float sum = 0;
  UNROLL
  for (u32 i = 0; i < ROUNDS_OF_RUNS * RUN; ++i) sum += values[i / RUN][i % RUN] * values[i / RUN][i % RUN];
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) squares[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
  UNROLL
  for (float each : squares) sum += each;
  const RowFactor<float> factor(sum, HIDDEN, args.norm.eps, [x](u32 i) { return float(x[i]); });
  UNROLL
  for (u32 i = 0; i < ROUNDS_OF_RUNS; ++i) {
    const u32 run = i * THREADS + threadIdx.x;
    if (run >= RUNS) break;
    float gain[RUN];
    gains[i].unpack(gain);
    UNROLL
    for (u32 j = 0; j < RUN; ++j) values[i][j] = factor.normed(values[i][j], gain[j], args.norm.offset);
    Vector<T> normed;
    normed.pack(values[i]);
    row[run] = normed;
    if (blockIdx.x % SPLIT == SPLIT - 1) normed.write(reinterpret_cast<char*>(args.normed + (x - args.x) + run * RUN));
  }
}

// Puts the token's row into `row`, after the norm if there is one.
DEVICE void load_row(const Arguments& args, const Vector<T>* gains, Vector<T>* row) {
  const T* const x = args.x + u64(blockIdx.x / SPLIT) * HIDDEN;
  float values[ROUNDS_OF_RUNS][RUN] = {};
  UNROLL
  for (u32 i = 0; i < ROUNDS_OF_RUNS; ++i) {
    const u32 run = i * THREADS + threadIdx.x;
    if (run >= RUNS) break;
    Vector<T> loaded;
    loaded.read(reinterpret_cast<const char*>(x + run * RUN));
    loaded.unpack(values[i]);
    if (!NORMED) row[run] = loaded;
  }
  if (NORMED) normalize(args, x, values, gains, row);
}

// Returns the index of a warp's largest key, and sets that key to 0. A lane's i-th key has the index 32 * i + lane.
template <u32 COUNT> DEVICE u32 take_largest(u32 (&keys)[COUNT]) {
  u32 best = 0, index = 0;
  UNROLL
  for (u32 i = 0; i < COUNT; ++i)
    if (keys[i] > best) best = keys[i], index = 32 * i + threadIdx.x;
  index = __reduce_min_sync(~0u, best == warp_max(best) ? index : ~0u);
  UNROLL
  for (u32 i = 0; i < COUNT; ++i) keys[i] = index == 32 * i + threadIdx.x ? 0 : keys[i];
  return index;
}

// Gives the experts outside the best groups the score `excluded`. A lane ranks one group.
DEVICE void keep_best_groups(float* choices, float excluded) {
  __shared__ float all[EACH * 32];
  UNROLL
  for (u32 i = 0; i < EACH; ++i) all[32 * i + threadIdx.x] = choices[i];
  __syncwarp();
  float best = minus_infinity(), second = best;
  for (u32 i = 0; i < GROUP_SIZE; ++i) {
    const float choice = all[threadIdx.x % GROUPS * GROUP_SIZE + i];
    second = fmaxf(second, fminf(best, choice)), best = fmaxf(best, choice);
  }
  u32 keys[1] = {threadIdx.x < GROUPS ? key_of(GROUP_TOP == 2 ? best + second : best) : 0}, kept = 0;
  for (u32 i = 0; i < KEPT_GROUPS; ++i) kept |= 1u << take_largest(keys);
  UNROLL
  for (u32 i = 0; i < EACH; ++i)
    choices[i] = kept >> min((32 * i + threadIdx.x) / GROUP_SIZE, 31) & 1 ? choices[i] : excluded;
}

// The first warp turns its lanes' logits into scores, and chooses among them.
DEVICE void choose(const Arguments& args, float* logits, const float* corrections) {
  __shared__ float scores[EACH * 32];
  float choices[EACH], total = 0;
  u32 keys[EACH], largest = 0, own = 0;
  UNROLL
  for (u32 i = 0; i < EACH; ++i) largest = max(largest, key_of(logits[i]));
  const float top = value_of(warp_max(largest));
  UNROLL
  for (u32 i = 0; i < EACH; ++i) total += choices[i] = SIGMOID ? 1 / (1 + expf(-logits[i])) : expf(logits[i] - top);
  const float factor = SIGMOID ? 1 : 1 / warp_sum(total);
  UNROLL
  for (u32 i = 0; i < EACH; ++i) {
    scores[32 * i + threadIdx.x] = choices[i] * factor;
    choices[i] = choices[i] * factor + corrections[i];
  }
  if (GROUPS > 1) keep_best_groups(choices, args.excluded_score);
  UNROLL
  for (u32 i = 0; i < EACH; ++i) keys[i] = 32 * i + threadIdx.x < EXPERTS ? key_of(choices[i]) : 0;
  UNROLL
  for (u32 slot = 0; slot < TOP; ++slot) {
    const u32 id = take_largest(keys);
    own = slot == threadIdx.x ? id : own;
  }
  __syncwarp();
  const float score = threadIdx.x < TOP ? scores[own] : 0, sum = warp_sum(score);
  if (threadIdx.x >= TOP) return;
  args.ids[blockIdx.x / SPLIT * TOP + threadIdx.x] = own;
  args.shares[blockIdx.x / SPLIT * TOP + threadIdx.x] =
      SHARE_T((args.renormalizes ? score / (sum + args.sum_eps) : score) * args.scale);
}

extern "C" __global__ void TEAM_OF_SPLIT __launch_bounds__(THREADS) route(const __grid_constant__ Arguments args) {
  __shared__ Vector<T> row[RUNS];
  __shared__ __align__(16) float dots[WARPS][TILES * 16];
  __shared__ Exchange<TILES * 4, 1, 1> exchange;
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Weights weights;
  weights.load(args.weight, 0, 0);
  Vector<T> gains[ROUNDS_OF_RUNS];
  UNROLL
  for (u32 i = 0; i < ROUNDS_OF_RUNS && NORMED; ++i)
    gains[i].read(reinterpret_cast<const char*>(args.gain + min(i * THREADS + threadIdx.x, RUNS - 1) * RUN));
  float logits[EACH], corrections[EACH];
  UNROLL
  for (u32 i = 0; i < EACH; ++i)
    logits[i] = element_or_zero(args.bias, 32 * i + lane),
    corrections[i] = element_or_zero(args.correction, 32 * i + lane);
  exchange.open();

  wait_for_previous_kernel();
  load_row(args, gains, row);
  __syncthreads();
  NO_UNROLL
  for (u32 tile = 0; tile < TILES; ++tile) {
    float sums[8] = {};
    NO_UNROLL
    for (u32 batch = 0; batch < BATCHES; ++batch) {
      if (tile || batch) weights.load(args.weight, tile, batch);
      weights.multiply(sums, reinterpret_cast<const uint4*>(row), batch);
    }
    if (lane % 4 < 2)
      dots[warp][16 * tile + lane % 4 * 8 + lane / 4] = lane % 4 ? sums[2] + sums[6] : sums[0] + sums[4];
  }
  __syncthreads();
  if (threadIdx.x < TILES * 4) {
    float4 sum = {};
    UNROLL
    for (u32 other = 0; other < WARPS; ++other) {
      const float4 part = reinterpret_cast<const float4*>(dots[other])[threadIdx.x];
      sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
    }
    exchange.send(args.workspace, threadIdx.x, 0, sum);
  }
  const Range own = exchange.receive(args.workspace);
  if (own.start == own.stop || warp) return;
  UNROLL
  for (u32 i = 0; i < EACH; ++i) {
    const u32 expert = min(32 * i + lane, EXPERTS - 1);
    const float4 quad = exchange.part(args.workspace, expert / (TILES * 16), expert % (TILES * 16) / 4, 0);
    logits[i] += expert % 4 == 0 ? quad.x : expert % 4 == 1 ? quad.y : expert % 4 == 2 ? quad.z : quad.w;
    logits[i] = 32 * i + lane >= EXPERTS ? minus_infinity() : ROUNDS ? float(T(logits[i])) : logits[i];
  }
  choose(args, logits, corrections);
}
