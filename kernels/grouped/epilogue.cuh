// What follows a grouped product. Settings: a type for each of its operands (Absent leaves it out), REAL, those of
// gating.cuh, and PAIRED, which is 1 if columns c and c + 8 of each 16 are a gate and its up projection.
#pragma once
#include "common/gating.cuh"
#include "grouped/groups.cuh"

DEVICE u32 result_column(u32 column) { return PAIRED ? column / 16 * 8 + column % 8 : column; }

// An element as it was loaded, since converting it would wait for the load. An absent one is zero.
template <class T> struct Loaded {
  T element = {};

  DEVICE Loaded(const Arguments& args, Role role, u32 row, u32 column, bool exists = true) {
    if constexpr (present<T>)
      if (exists) element = read_element<T>(element_at(args, role, row, column));
  }
  DEVICE REAL value() const {
    if constexpr (present<T>) return widen<REAL>(element);
    else return 0;
  }
};

template <class T> DEVICE void store(const Arguments& args, Role role, u32 row, u32 column, REAL value) {
  if constexpr (present<T>) write_element(element_at(args, role, row, column), round_to<T>(value));
}

// The bias of a group's `column` and `column + 8`, and with HAS_FACTORS their factors. Past the last group they are 0.
template <bool HAS_FACTORS> struct ColumnTerms {
  Loaded<BIAS_T> first, second;
  Loaded<UP_BIAS_T> up;
  float factors[2] = {1, 1};

  DEVICE ColumnTerms(const Arguments& args, u32 group, u32 column)
      : first(args, BIAS, group, result_column(column), group < args.groups && column < args.n),
        second(args, BIAS, group, column + 8, !PAIRED && group < args.groups && column + 8 < args.n),
        up(args, UP_BIAS, group, result_column(column), group < args.groups && column < args.n) {
    if (HAS_FACTORS && group < args.groups && column < args.n) {  // they are padded to whole strips
      const float* const all = section_of<float>(args, FACTOR_SECTION, group);
      factors[0] = all[column], factors[1] = all[column + 8];
    }
  }
  DEVICE REAL bias(u32 half) const { return !half ? first.value() : PAIRED ? up.value() : second.value(); }
};

// The result for a pre-activation `z`, which with a gate is the up projection's.
DEVICE REAL activated(REAL gate, REAL z) {
  const Gating<REAL> halves(gate, z);
  return PAIRED || present<GATE_T> ? halves.activated * halves.up : activate(ACTIVATION, z);
}

// Stores what comes of one row's pre-activations in `column` and `column + 8`. Without a group, that is zeros.
DEVICE void finish(const Arguments& args, bool has_group, u32 row, u32 column, const REAL (&z)[2]) {
  UNROLL
  for (u32 half = 0; half < 2; ++half) {
    const u32 own = column + 8 * half;
    if (own >= args.n) return;
    store<PREACTIVATION_T>(args, PREACTIVATION, row, own, has_group ? z[half] : 0);
    if (PAIRED && !half) continue;
    const REAL gate = PAIRED ? z[0] : Loaded<GATE_T>(args, GATE, row, own).value();
    store<OUT_T>(args, OUT, row, result_column(own), has_group ? activated(gate, z[half]) : 0);
  }
}
