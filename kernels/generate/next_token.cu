// Chooses each sequence's next token from its logits, which are of the dtype LOGITS_T. A block takes one sequence.
//
// It applies the repetition penalty, the ban on ending, the temperature, top-k, top-p and min-p, in that order. With
// `noise` it then samples, by taking the largest quotient of a probability and an exponential variate, as
// torch.multinomial does. The filters find their thresholds by bisection, and sum probabilities as integers, so the
// result does not depend on the order in which threads run.
#include "generate/keys.cuh"

enum Mark { SEEN = 1, BANNED = 2, ENDS = 4 };  // as in pycublaslt/transformers/sampling.py

struct Arguments {
  const LOGITS_T* logits;
  const float* noise;        // null for the most likely token
  u8* marks;                 // for each token of each sequence
  u64* candidates;           // a workspace of the same shape
  i64 *tokens, *unfinished;  // the latter becomes -1 if the scores are no distribution
  double alpha, beta;        // alpha is not zero while the BANNED tokens are banned
  i64 logits_stride, padding;
  u32 vocabulary, top_k;
  float penalty, inverse_temperature, top_p, min_p;
};

constexpr u32 THREADS = 1024, TOGETHER = 16, INDEX_BITS = 24, INDEX_MASK = (1 << INDEX_BITS) - 1;

template <class Combine> DEVICE u64 block_reduce(u64 value, Combine combine) {
  __shared__ u64 of_warp[32];
  const auto in_warp = [combine](u64 own) {
    UNROLL
    for (u32 distance = 16; distance; distance /= 2) own = combine(own, __shfl_xor_sync(~0u, own, distance));
    return own;
  };
  value = in_warp(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return in_warp(of_warp[threadIdx.x % 32]);
}

DEVICE u64 block_sum(u64 value) {
  return block_reduce(value, [](u64 a, u64 b) { return a + b; });
}
DEVICE u64 block_max(u64 value) {
  return block_reduce(value, [](u64 a, u64 b) { return max(a, b); });
}

// A score and an index in one number, which sorts by the score first.
DEVICE u64 entry_of(u32 key, u32 index) { return u64(key) << INDEX_BITS | index & INDEX_MASK; }
DEVICE float score_in(u64 entry) { return value_of(entry >> INDEX_BITS); }
DEVICE u64 mass_of(float score, float top) { return __expf(score - top) * 0x1p38f; }

// Returns the largest entry that passes a test which all smaller ones pass too. Bits below `lowest_bit` stay zero.
template <class Test> DEVICE u64 bisected(int lowest_bit, Test passes) {
  u64 found = 0;
  NO_UNROLL
  for (int bit = 31 + INDEX_BITS; bit >= lowest_bit; --bit)
    if (passes(found | 1ull << bit)) found |= 1ull << bit;
  return found;
}

template <bool MARKED, class Visit> DEVICE void visit_scores(const Arguments& args, Visit visit) {
  const LOGITS_T* const logits = args.logits + blockIdx.x * args.logits_stride;
  const u8* const marks = args.marks + u64(blockIdx.x) * args.vocabulary;
  const u32 bans = args.alpha != 0 ? BANNED : 0;
  const float inverse_penalty = 1 / args.penalty;
  NO_UNROLL
  for (u32 start = threadIdx.x; start < args.vocabulary; start += TOGETHER * THREADS) {
    LOGITS_T loaded[TOGETHER];
    u8 marked[TOGETHER];
    UNROLL
    for (u32 i = 0; i < TOGETHER; ++i) {
      const u32 index = min(start + i * THREADS, args.vocabulary - 1);
      loaded[i] = logits[index], marked[i] = MARKED ? marks[index] : 0;
    }
    UNROLL
    for (u32 i = 0; i < TOGETHER; ++i) {
      float score = float(loaded[i]);
      if (marked[i] & SEEN) score *= score < 0 ? args.penalty : inverse_penalty;
      if (marked[i] & bans) score = minus_infinity();
      if (start + i * THREADS < args.vocabulary) visit(score * args.inverse_temperature, start + i * THREADS);
    }
  }
}

template <class Visit> DEVICE void for_each_score(const Arguments& args, Visit visit) {
  if (args.penalty != 1 || args.alpha != 0) visit_scores<true>(args, visit);
  else visit_scores<false>(args, visit);
}

// Returns a key below which the first filter surely removes a token. `own_best` is that of the thread's best token.
DEVICE u32 lower_bound(const Arguments& args, u32 own_best, float top) {
  const auto enough_threads = [&](u64 bound) {
    return __syncthreads_count(entry_of(own_best, 0) >= bound) >= args.top_k;
  };
  if (args.top_k) return bisected(INDEX_BITS, enough_threads) >> INDEX_BITS;
  return key_of(top + logf(args.top_p < 1 ? (1 - args.top_p) / args.vocabulary : args.min_p) - 1);
}

DEVICE u32 sampled(const Arguments& args, u32 own_best, float top) {
  __shared__ u32 count;
  u64* const candidates = args.candidates + u64(blockIdx.x) * args.vocabulary;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  const u32 bound = lower_bound(args, own_best, top);
  u64 tail = 0, least = 0, best = 0;
  for_each_score(args, [&](float score, u32 index) {
    if (key_of(score) >= bound) candidates[atomicAdd(&count, 1)] = entry_of(key_of(score), index);
    else if (!args.top_k) tail += mass_of(score, top);
  });
  __syncthreads();
  const auto sum_from = [&](u64 threshold, auto term) {
    u64 sum = 0;
    for (u32 i = threadIdx.x; i < count; i += THREADS) sum += candidates[i] >= threshold ? term(candidates[i]) : 0;
    return block_sum(sum);
  };
  const auto one = [](u64) { return 1ull; };
  const auto mass = [top](u64 entry) { return mass_of(score_in(entry), top); };
  // Top-k keeps all tokens that tie with the last. Top-p cuts between them, and keeps those with the higher ids.
  if (args.top_k) least = bisected(INDEX_BITS, [&](u64 threshold) { return sum_from(threshold, one) >= args.top_k; });
  if (args.top_p < 1) {
    const u64 needed = max(u64(double(sum_from(least, mass) + block_sum(tail)) * args.top_p), 1ull);
    least = max(least, bisected(0, [&](u64 threshold) { return sum_from(threshold, mass) >= needed; }));
  }
  for (u32 i = threadIdx.x; i < count; i += THREADS) {
    const u32 index = candidates[i] & INDEX_MASK;
    const float odds = expf(score_in(candidates[i]) - top),
                noise = args.noise[u64(blockIdx.x) * args.vocabulary + index];
    if (candidates[i] >= least && odds >= args.min_p) best = max(best, entry_of(key_of(odds / noise), ~index));
  }
  return ~block_max(best) & INDEX_MASK;
}

extern "C" __global__ void __launch_bounds__(THREADS) next_token(const __grid_constant__ Arguments args) {
  u32 own_best = 0, own_index = 0;
  for_each_score(args, [&](float score, u32 index) {
    if (key_of(score) > own_best) own_best = key_of(score), own_index = index;
  });
  const u64 best = block_max(entry_of(own_best, ~own_index));
  const bool can_sample = isfinite(score_in(best));
  const u32 token = args.noise && can_sample ? sampled(args, own_best, score_in(best)) : ~best & INDEX_MASK;
  if (threadIdx.x) return;
  u8& mark = args.marks[u64(blockIdx.x) * args.vocabulary + token];
  const bool is_unfinished = args.unfinished[blockIdx.x];
  mark |= SEEN;
  args.tokens[blockIdx.x] = is_unfinished || args.padding < 0 ? token : args.padding;
  args.unfinished[blockIdx.x] = args.noise && !can_sample ? -1 : is_unfinished && !(mark & ENDS);
}
