// The arguments of the attention kernel, and the new token's queries, key and value as its products take them.
//
// Settings: ELEMENT_T is the dtype, WIDTH the head width, and GROUP the number of query heads for each of the KV_HEADS.
// NORMS gives queries and keys an RMS norm. The first ROTATED columns of each get the rotary embedding, in pairs that
// are INTERLEAVED or lie half of those columns apart. Its tables are of ANGLE_T, with an entry PER_PAIR or per column.
// With APPENDS the kernel writes the new key and value to the KV cache. Without, it finds them there.
#pragma once
#include "common/norm.cuh"
#include "generate/exchange.cuh"

using T = ELEMENT_T;

struct Strides {
  i64 sequence, head;  // in elements
};

struct Arguments {
  const T *queries, *new_keys, *new_values, *gates, *query_gain, *key_gain;
  const ANGLE_T *cosines, *sines;
  const SINK_T* sinks;
  const MASK_T* mask;        // [sequences, capacity]: true where a key is visible, or a number to add to its score
  const i64* first_visible;  // for each row of the mask
  const i64* position;       // of the new token in the cache
  T *keys, *values;          // [sequences, KV_HEADS, capacity, WIDTH]
  T* out;                    // [sequences, KV_HEADS * GROUP, WIDTH]
  Workspace workspace;
  double alpha, beta;
  NormOptions query_norm, key_norm;
  Strides query_strides, key_strides, value_strides, gate_strides;
  i64 angle_stride, mask_stride, first_stride, capacity;
  float scale, soft_cap;
};

// A product has room for eight queries, so a larger group is divided among several teams of blocks.
constexpr u32 PASSES = (GROUP + 7) / 8, QUERIES = (GROUP + PASSES - 1) / PASSES;
constexpr u32 NEW_KEY = QUERIES, NEW_VALUE = QUERIES + 1, NEW_ROWS = QUERIES + 2, NEW_PITCH = WIDTH + 8;

// What one team of blocks works on.
struct Team {
  u32 sequence, kv_head, pass;
  i64 cache_offset;

  DEVICE Team(const Arguments& args) {
    const u32 team = blockIdx.x / SPLIT;
    sequence = team / PASSES / KV_HEADS, kv_head = team / PASSES % KV_HEADS, pass = team % PASSES;
    cache_offset = team / PASSES * args.capacity * WIDTH;
  }
  DEVICE bool has_query(u32 query) const { return pass * QUERIES + query < GROUP; }
  DEVICE u32 head_of(u32 query) const { return kv_head * GROUP + min(pass * QUERIES + query, GROUP - 1); }
  DEVICE i64 offset(Strides strides, u32 head) const { return sequence * strides.sequence + head * strides.head; }
};

// A warp prepares whole rows. A lane loads each of its columns together with that column's partner in the rotation.
struct NewRows {
  static constexpr u32 ROUNDS = (NEW_ROWS + WARPS - 1) / WARPS, EACH = (WIDTH + 31) / 32,
                       HALF = ROTATED ? ROTATED / 2 : 1;
  float2 gains[ROUNDS][EACH];

  static DEVICE u32 row_in(u32 round) { return round * WARPS + threadIdx.x / 32; }
  static DEVICE u32 column_at(u32 i) { return min(32 * i + threadIdx.x % 32, WIDTH - 1); }
  static DEVICE bool is_rotated(u32 column) { return int(column) < ROTATED; }
  static DEVICE bool leads_pair(u32 column) { return INTERLEAVED ? column % 2 == 0 : column < HALF; }
  static DEVICE float2 with_partner(const T* row, u32 column) {
    const u32 distance = !is_rotated(column) ? 0 : INTERLEAVED ? 1 : HALF;
    return {float(row[column]), float(row[leads_pair(column) ? column + distance : column - distance])};
  }

  DEVICE NewRows(const Arguments& args) {
    UNROLL
    for (u32 round = 0; round < ROUNDS && NORMS; ++round) {
      const T* gain = row_in(round) < QUERIES ? args.query_gain : args.key_gain;
      UNROLL
      for (u32 i = 0; i < EACH; ++i) gains[round][i] = with_partner(gain, column_at(i));
    }
  }

  static DEVICE const T* source(const Arguments& args, const Team& team, u32 row, i64 cached) {
    if (row < QUERIES) return args.queries + team.offset(args.query_strides, team.head_of(row));
    if (!APPENDS) return (row == NEW_KEY ? args.keys : args.values) + cached;
    return row == NEW_KEY ? args.new_keys + team.offset(args.key_strides, team.kv_head)
                          : args.new_values + team.offset(args.value_strides, team.kv_head);
  }

  DEVICE void normalize(float2* values, const T* from, u32 round, NormOptions norm) const {
    float squares = 0;
    UNROLL
    for (u32 i = 0; i < EACH; ++i) squares += 32 * i + threadIdx.x % 32 < WIDTH ? values[i].x * values[i].x : 0;
    const RowFactor<float> factor(warp_sum(squares), WIDTH, norm.eps, [from](u32 i) { return float(from[i]); });
    UNROLL
    for (u32 i = 0; i < EACH; ++i) {
      values[i].x = factor.normed(values[i].x, gains[round][i].x, norm.offset);
      values[i].y = factor.normed(values[i].y, gains[round][i].y, norm.offset);
    }
  }

  // Fills `rows`, and the cache at `position`. The previous kernel must have finished.
  DEVICE void prepare(const Arguments& args, const Team& team, u32 position, T (*rows)[NEW_PITCH]) const {
    const i64 cached = team.cache_offset + i64(position) * WIDTH;
    float2 values[ROUNDS][EACH], turns[EACH];
    UNROLL
    for (u32 i = 0; i < EACH; ++i) {
      const u32 column = column_at(i), entry = !PER_PAIR ? column : INTERLEAVED ? column / 2 : column % HALF;
      const i64 at = team.sequence * args.angle_stride + entry;
      turns[i] = is_rotated(column) ? float2{float(args.cosines[at]), float(args.sines[at])} : float2{};
      UNROLL
      for (u32 round = 0; round < ROUNDS; ++round)
        values[round][i] = with_partner(source(args, team, min(row_in(round), NEW_VALUE), cached), column);
    }
    UNROLL
    for (u32 round = 0; round < ROUNDS; ++round) {
      const u32 row = row_in(round);
      if (row >= NEW_ROWS) break;
      if (NORMS && row != NEW_VALUE)
        normalize(values[round], source(args, team, row, cached), round,
                  row < QUERIES ? args.query_norm : args.key_norm);
      const bool appends = APPENDS && row >= NEW_KEY && blockIdx.x % (SPLIT * PASSES) == 0;
      UNROLL
      for (u32 i = 0; i < EACH; ++i) {
        const u32 column = 32 * i + threadIdx.x % 32;
        const float2 own = values[round][i];
        const float turned = own.x * turns[i].x + (leads_pair(column) ? -own.y : own.y) * turns[i].y;
        const T value = T(is_rotated(column) && row != NEW_VALUE ? turned : own.x);
        if (column < WIDTH) rows[row][column] = value;
        if (column < WIDTH && appends) (row == NEW_KEY ? args.keys : args.values)[cached + column] = value;
      }
    }
  }
};
