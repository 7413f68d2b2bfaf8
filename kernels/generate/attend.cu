// Attention for one new token of each sequence, with the norms of queries and keys, the rotary embedding and the write
// to the KV cache. attention_inputs.cuh has the arguments and most settings.
//
// A team of SPLIT blocks takes one KV head of one sequence. Its warps take tiles of 16 keys in turn, each through its
// own ring of DEPTH tiles. Keys are the rows of the tensor cores' products, and queries are their columns. Only the
// cache from the first visible key to the new token is read, so the rest may hold anything.
//
// The mask, the position, the gains and the older part of the cache are read before the wait for the previous kernel.
// Settings: CAPPED limits the scores with tanh, SINK_T adds a key without a value, and GATED multiplies the result by
// a sigmoid.
#include "common/shared_memory.cuh"
#include "generate/attention_inputs.cuh"
#include "generate/keys.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"

constexpr u32 TILE = 16, DEPTH = 2, PIECES = WIDTH / 8, STEPS = WIDTH / 16, WORKERS = WARPS * SPLIT;
constexpr bool SWIZZLED = WIDTH % 64 == 0;
constexpr u32 PITCH = 2 * WIDTH + (SWIZZLED ? 0 : 16), VALUES = TILE * PITCH, SLOT = 2 * VALUES, RING = DEPTH * SLOT;
constexpr u32 ROW_QUADS = WIDTH / 4, PART_PITCH = WIDTH + 4;
constexpr float LOWEST = -1e38f, LOG2_E = 1.44269504f;

// Where 16 bytes of a row lie in a tile. A swizzle or a padded pitch spreads eight rows over all banks.
DEVICE u32 in_tile(u32 row, u32 piece) { return row * PITCH + (SWIZZLED ? piece ^ row % 8 : piece) * 16; }

DEVICE float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

DEVICE u32 packed(float first, float second) {
  T pair[2];
  u32 word;
  round_pair(pair, first, second);
  memcpy(&word, pair, sizeof(word));
  return word;
}

// The keys that one warp reads.
struct Keys {
  const T *keys, *values;
  const MASK_T* mask;
  u32 first, position, ring;

  DEVICE void fetch(u32 tile, u32 slot) const {
    if (tile <= position / TILE) {
      UNROLL
      for (u32 i = 0; i < STEPS; ++i) {
        const u32 index = 32 * i + threadIdx.x % 32, row = index / PIECES, key = tile * TILE + row;
        const u32 to = ring + slot * SLOT + in_tile(row, index % PIECES);
        const i64 from = i64(tile) * TILE * WIDTH + 8 * index;
        const bool is_old = key >= first && key < position;
        copy_or_zero(to, keys + from, is_old);
        copy_or_zero(to + VALUES, values + from, is_old);
      }
    }
    commit_copies();
  }

  DEVICE MASK_T mask_at(u32 key) const { return mask[min(key, position)]; }

  // Returns a score in powers of two. The most negative number of a mask's dtype hides a key, as infinity does.
  DEVICE float masked(float score, u32 key, MASK_T entry) const {
    const float added = same<MASK_T, bool> ? 0 : float(entry);
    const bool is_hidden = same<MASK_T, bool> ? !float(entry) : added <= (same<MASK_T, __half> ? -65504 : LOWEST);
    return is_hidden || key > position ? minus_infinity() : (score + added) * LOG2_E;
  }
};

// A warp's running softmax. With g = lane / 4 and t = lane % 4, a lane has queries 2t and 2t + 1, against keys g and
// g + 8 of a tile, and then columns g and g + 8 of each 16 of the result.
struct Softmax {
  float sums[STEPS][4] = {}, largest[2] = {LOWEST, LOWEST}, total[2] = {};

  DEVICE void add(float* scores, const u32 (*values)[4]) {
    UNROLL
    for (u32 q = 0; q < 2; ++q) {
      float top = fmaxf(largest[q], fmaxf(scores[q], scores[q + 2]));
      UNROLL
      for (u32 distance = 4; distance < 32; distance *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
      const float fading = power_of_two(largest[q] - top);
      scores[q] = power_of_two(scores[q] - top), scores[q + 2] = power_of_two(scores[q + 2] - top);
      largest[q] = top, total[q] = total[q] * fading + scores[q] + scores[q + 2];
      UNROLL
      for (u32 step = 0; step < STEPS; ++step) sums[step][q] *= fading, sums[step][q + 2] *= fading;
    }
    const u32 weights[2] = {transposed_matrix(packed(scores[0], scores[1])),
                            transposed_matrix(packed(scores[2], scores[3]))};
    UNROLL
    for (u32 step = 0; step < STEPS; ++step) mma(sums[step], values[step], weights);
  }

  // Writes a row for each query: its sums, its largest score and its total.
  DEVICE void store(float* rows) {
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLL
    for (u32 q = 0; q < 2; ++q) {
      UNROLL
      for (u32 distance = 4; distance < 32; distance *= 2) total[q] += __shfl_xor_sync(~0u, total[q], distance);
      if (2 * t + q >= QUERIES) continue;
      float* const row = rows + (2 * t + q) * PART_PITCH;
      UNROLL
      for (u32 i = 0; i < PIECES; ++i) row[8 * i + g] = sums[i / 2][q + i % 2 * 2];
      if (g == 0) row[WIDTH] = largest[q], row[WIDTH + 1] = total[q];
    }
  }
};

// Four columns of a weighted sum over some of the keys. `totals` has the largest score and the sum of the weights.
struct Partial {
  float4 sums, totals;
};

template <u32 COUNT, class Read> DEVICE Partial merged(Read read) {
  Partial parts[COUNT], all = {{}, {LOWEST}};
  UNROLL
  for (u32 i = 0; i < COUNT; ++i) parts[i] = read(i), all.totals.x = fmaxf(all.totals.x, parts[i].totals.x);
  UNROLL
  for (const Partial& part : parts) {
    const float weight = power_of_two(part.totals.x - all.totals.x);
    all.totals.y += weight * part.totals.y;
    all.sums.x += weight * part.sums.x, all.sums.y += weight * part.sums.y;
    all.sums.z += weight * part.sums.z, all.sums.w += weight * part.sums.w;
  }
  return all;
}

template <class Sink> DEVICE float sink_weight(const Sink* sinks, u32 head, float largest) {
  if constexpr (present<Sink>) return power_of_two(float(sinks[head]) * LOG2_E - largest);
  else return 0;
}

DEVICE void finish(const Arguments& args, const Team& team, u32 item, const Partial& all) {
  const u32 head = team.head_of(item / ROW_QUADS), column = item % ROW_QUADS * 4;
  if (!team.has_query(item / ROW_QUADS)) return;
  const float total = all.totals.y + sink_weight(args.sinks, head, all.totals.x), factor = total == 0 ? 0 : 1 / total;
  float result[4] = {all.sums.x * factor, all.sums.y * factor, all.sums.z * factor, all.sums.w * factor};
  UNROLL
  for (u32 i = 0; i < 4 && GATED; ++i)
    result[i] /= 1 + __expf(-float(args.gates[team.offset(args.gate_strides, head) + column + i]));
  T* const to = args.out + (i64(team.sequence) * KV_HEADS * GROUP + head) * WIDTH + column;
  *reinterpret_cast<uint2*>(to) = {packed(result[0], result[1]), packed(result[2], result[3])};
}

extern "C" __global__ void TEAM_OF_SPLIT __launch_bounds__(WARPS * 32) attend(const __grid_constant__ Arguments args) {
  __shared__ __align__(16) T fresh[NEW_ROWS][NEW_PITCH];
  __shared__ Exchange<QUERIES * ROW_QUADS, 2, SPLIT> exchange;
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), g = lane / 4, t = lane % 4;
  const Team team(args);
  const Keys keys = {args.keys + team.cache_offset,
                     args.values + team.cache_offset,
                     args.mask + team.sequence * args.mask_stride,
                     u32(args.first_visible[team.sequence * args.first_stride]),
                     u32(*args.position),
                     shared_address(warp * RING)};
  const u32 first_tile = keys.first / TILE + warp * SPLIT + exchange.rank(), last_tile = keys.position / TILE;
  UNROLL
  for (u32 slot = 0; slot < DEPTH; ++slot) keys.fetch(first_tile + slot * WORKERS, slot);
  MASK_T entries[2] = {keys.mask_at(first_tile * TILE + g), keys.mask_at(first_tile * TILE + g + 8)};
  const NewRows new_rows(args);
  exchange.open();

  wait_for_previous_kernel();
  release_next_kernel();
  new_rows.prepare(args, team, keys.position, fresh);
  __syncthreads();
  u32 queries[STEPS][2];
  UNROLL
  for (u32 i = 0; i < PIECES; ++i)
    queries[i / 2][i % 2] = g < QUERIES ? reinterpret_cast<u32*>(fresh[g])[4 * i + t] : 0;

  Softmax softmax;
  NO_UNROLL
  for (u32 tile = first_tile, slot = 0; tile <= last_tile; tile += WORKERS, slot = (slot + 1) % DEPTH) {
    const u32 start = keys.ring + slot * SLOT, next = (tile + WORKERS) * TILE + g;
    const MASK_T next_entries[2] = {keys.mask_at(next), keys.mask_at(next + 8)};
    wait_for_copies<DEPTH - 1>();
    __syncwarp();
    if (tile == last_tile) {
      for (u32 i = lane; i < 2 * PIECES; i += 32)
        at_address<uint4>(start + i / PIECES * VALUES + in_tile(keys.position % TILE, i % PIECES)) =
            reinterpret_cast<const uint4*>(fresh[NEW_KEY + i / PIECES])[i % PIECES];
      __syncwarp();
    }
    u32 fragments[STEPS][4];
    float halves[2][4] = {}, scores[4];
    UNROLL
    for (u32 step = 0; step < STEPS; ++step)
      load_matrices(fragments[step], start + in_tile(lane % 16, 2 * step + lane / 16));
    UNROLL
    for (u32 step = 0; step < STEPS; ++step) mma(halves[step % 2], fragments[step], queries[step]);
    UNROLL
    for (u32 step = 0; step < STEPS; ++step)
      load_matrices_transposed(fragments[step],
                               start + VALUES + in_tile(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
    UNROLL
    for (u32 i = 0; i < 4; ++i) {
      const float score = (halves[0][i] + halves[1][i]) * args.scale;
      scores[i] = keys.masked(CAPPED ? tanhf(score / args.soft_cap) * args.soft_cap : score,
                              tile * TILE + g + i / 2 * 8, entries[i / 2]);
    }
    softmax.add(scores, fragments);
    __syncwarp();
    keys.fetch(tile + DEPTH * WORKERS, slot);
    entries[0] = next_entries[0], entries[1] = next_entries[1];
  }

  // The warps' results meet in their rings, and then the blocks' in the exchange.
  softmax.store(&shared_at<float>(warp * RING));
  __syncthreads();
  for (u32 item = threadIdx.x; item < QUERIES * ROW_QUADS; item += WARPS * 32) {
    const Partial block = merged<WARPS>([item](u32 other) {
      const float* const row = &shared_at<float>(other * RING) + item / ROW_QUADS * PART_PITCH;
      return Partial{reinterpret_cast<const float4*>(row)[item % ROW_QUADS], {row[WIDTH], row[WIDTH + 1]}};
    });
    exchange.send(args.workspace, item, 0, block.sums);
    exchange.send(args.workspace, item, 1, block.totals);
  }
  const Range own = exchange.receive(args.workspace);
  for (u32 item = own.start + threadIdx.x; item < own.stop; item += WARPS * 32) {
    finish(args, team, item, merged<SPLIT>([&](u32 sender) {
             return Partial{exchange.part(args.workspace, sender, item, 0),
                            exchange.part(args.workspace, sender, item, 1)};
           }));
  }
}
