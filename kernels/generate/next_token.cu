// Chooses each sequence's next token from its logits, which are of the dtype LOGITS_T. A block takes one sequence.
//
// It applies the repetition penalty, the ban on ending, the temperature, top-k, top-p and min-p, in that order. With
// `samples` it then samples, by taking the largest quotient of a probability and an exponential variate, as
// torch.multinomial does. The filters find their thresholds by bisection, and sum probabilities as integers, so the
// result does not depend on the order in which threads run. ALIGNED says that the rows of logits are whole, aligned
// runs.
#include "common/vector.cuh"
#include "generate/keys.cuh"

enum Mark { SEEN = 1, BANNED = 2, ENDS = 4 };  // as in pycublaslt/transformers/sampling.py

struct Arguments {
  const LOGITS_T* logits;
  const float* noise;
  u8* marks;                 // for each token of each sequence, in rows that are padded to whole runs
  u64* candidates;           // a workspace, with room for each token of each sequence
  i64 *tokens, *unfinished;  // the latter becomes -1 if the scores are no distribution
  double alpha, beta;        // alpha is not zero while the BANNED tokens are banned
  i64 logits_stride, padding;
  u32 vocabulary, top_k;
  float penalty, inverse_penalty, inverse_temperature, top_p, min_p;
  u32 samples;
};

constexpr u32 THREADS = 1024, TOGETHER = 8 / sizeof(LOGITS_T), INDEX_BITS = 24, INDEX_MASK = (1 << INDEX_BITS) - 1;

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

DEVICE u32 runs_in(const Arguments& args) { return (args.vocabulary + RUN - 1) / RUN; }
DEVICE u8* marks_of(const Arguments& args) { return args.marks + u64(blockIdx.x) * runs_in(args) * RUN; }

// The logits and marks of RUN tokens. Those past the vocabulary get the lowest score.
struct Run {
  Vector<LOGITS_T> logits;
  u64 marks;

  DEVICE void load(const Arguments& args, u32 run) {
    const LOGITS_T* const from = args.logits + blockIdx.x * args.logits_stride + run * RUN;
    marks = args.penalty != 1 || args.alpha != 0 ? reinterpret_cast<const u64*>(marks_of(args))[run] : 0;
    if (ALIGNED) {
      logits.read(reinterpret_cast<const char*>(from));
    } else {
      float values[RUN];
      UNROLL
      for (u32 i = 0; i < RUN; ++i) values[i] = run * RUN + i < args.vocabulary ? float(from[i]) : minus_infinity();
      logits.pack(values);
    }
  }

  // Returns the key of the largest score.
  DEVICE u32 unpack(const Arguments& args, float* scores) const {
    logits.unpack(scores);
    UNROLL
    for (u32 i = 0; i < RUN && marks; ++i) {
      if (marks >> 8 * i & SEEN) scores[i] *= scores[i] < 0 ? args.penalty : args.inverse_penalty;
      if (marks >> 8 * i & BANNED && args.alpha != 0) scores[i] = minus_infinity();
    }
    float largest = minus_infinity();
    bool has_nan = false;
    UNROLL
    for (u32 i = 0; i < RUN; ++i)
      scores[i] *= args.inverse_temperature, largest = fmaxf(largest, scores[i]), has_nan |= scores[i] != scores[i];
    return has_nan ? ~0u : key_of(largest);
  }
};

// Calls `visit` with the scores of each of a thread's runs, the key of their largest, and the run's index.
template <class Visit> DEVICE void for_each_run(const Arguments& args, Visit visit) {
  NO_UNROLL
  for (u32 start = threadIdx.x; start < runs_in(args); start += TOGETHER * THREADS) {
    Run runs[TOGETHER];
    UNROLL
    for (u32 i = 0; i < TOGETHER; ++i) runs[i].load(args, min(start + i * THREADS, runs_in(args) - 1));
    UNROLL
    for (u32 i = 0; i < TOGETHER; ++i) {
      float scores[RUN];
      const u32 key = runs[i].unpack(args, scores);
      if (start + i * THREADS < runs_in(args)) visit(scores, key, start + i * THREADS);
    }
  }
}

DEVICE u32 first_best_token(const Arguments& args, u32 run) {
  Run loaded;
  loaded.load(args, run);
  float scores[RUN];
  const u32 key = loaded.unpack(args, scores);
  u32 first = 0;
  UNROLL
  for (int i = RUN - 1; i >= 0; --i) first = key_of(scores[i]) == key ? i : first;
  return run * RUN + first;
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
  for_each_run(args, [&](const float* scores, u32 largest, u32 run) {
    if (args.top_k && largest < bound) return;
    UNROLL
    for (u32 i = 0; i < RUN; ++i) {
      if (run * RUN + i >= args.vocabulary) break;
      if (key_of(scores[i]) >= bound) candidates[atomicAdd(&count, 1)] = entry_of(key_of(scores[i]), run * RUN + i);
      else if (!args.top_k) tail += mass_of(scores[i], top);
    }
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
  u32 own_best = 0, own_run = 0;
  for_each_run(args, [&](const float*, u32 largest, u32 run) {
    if (largest > own_best) own_best = largest, own_run = run;
  });
  const u64 best = block_max(entry_of(own_best, ~own_run));
  const bool can_sample = isfinite(score_in(best)), samples = args.samples && can_sample;
  const u32 drawn = samples ? sampled(args, own_best, score_in(best)) : 0;
  if (threadIdx.x) return;
  const u32 token = samples ? drawn : first_best_token(args, ~best & INDEX_MASK);
  u8& mark = marks_of(args)[token];
  const bool is_unfinished = args.unfinished[blockIdx.x];
  mark |= SEEN;
  args.tokens[blockIdx.x] = is_unfinished || args.padding < 0 ? token : args.padding;
  args.unfinished[blockIdx.x] = args.samples && !can_sample ? -1 : is_unfinished && !(mark & ENDS);
}
