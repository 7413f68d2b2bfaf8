// What follows the product in all our GEMM kernels, plain and grouped. With z = alpha * factor * sum + bias, the
// setting SIDE says what the side input is, an array like out, and so what out is:
//   RESIDUAL  activation(z) + side, which may be absent
//   GATE      activation(side) * z
//   SAVED     slope(side) * z, for a saved pre-activation
// Further settings, beside those of gating.cuh and runs.cuh:
//   REAL     the type of the arithmetic
//   GATED    1 if columns c and c + 8 of each 16 are a gate and its up projection. They give one result,
//            activation(gate) * up, so out is half as wide as the product. There is then no side input.
//   STRIDED  1 if the elements of some operand's rows are not neighbours
// and a type for each operand, such as BIAS_T. An input is left out if its type is Absent or its pointer null.
#pragma once
#include "common/gating.cuh"
#include "common/runs.cuh"

// These two are as in pycublaslt/routes/epilogue.py. A bias has a row for each group; if GATED, the first is the
// gate's.
enum Operand { OUT, SIDE_INPUT, SECOND_RESULT, BIAS, UP_BIAS, OPERANDS };
enum Side { RESIDUAL, GATE, SAVED };

struct EpiloguePointers {
  char* of[OPERANDS];
};

struct EpilogueSteps {
  i64 row[OPERANDS], column[OPERANDS];  // in bytes
};

// Where a column of the product goes in the result.
DEVICE u32 result_column(u32 column) { return GATED ? column / 16 * 8 + column % 8 : column; }

template <int BYTES> struct Unsigned {
  using Type = u16;
};
template <> struct Unsigned<4> {
  using Type = u32;
};
template <> struct Unsigned<8> {
  using Type = u64;
};

// An element's bits. A conversion, even of the stand-in for one that does not exist, would wait for the load.
template <class T> struct Loaded {
  using Bits = typename Unsigned<sizeof(T)>::Type;
  static constexpr Bits NEGATIVE_ZERO = Bits(1) << (8 * sizeof(Bits) - 1);
  Bits bits;

  DEVICE REAL value() const {
    if constexpr (present<T>) {
      T element;
      memcpy(&element, &bits, sizeof(T));
      return widen<REAL>(element);
    } else {
      return 0;
    }
  }
};

// What turns the sums of one column of the product into z.
struct Column {
  float factor;
  Loaded<BIAS_T> own_bias;
  Loaded<UP_BIAS_T> up_bias;
  bool is_up;

  DEVICE REAL bias() const { return is_up ? up_bias.value() : own_bias.value(); }
  DEVICE REAL z(REAL sum, REAL multiplier) const { return fma(sum, multiplier * factor, bias()); }
};

DEVICE REAL gated(int activation, REAL gate, REAL up) {
  const Gating<REAL> halves(activation, gate, up);
  return halves.activated * halves.up;
}

// `value` has its activation already if the side input is a residual. The addition never fuses with that, so that every
// way of storing a result gives the same bits.
DEVICE REAL with_side(int activation, REAL value, REAL side) {
  if (!present<SIDE_T>) return value;
  if (SIDE == RESIDUAL) return same<REAL, float> ? REAL(__fadd_rn(value, side)) : value + side;
  return SIDE == GATE ? gated(activation, side, value) : value * slope(activation, side);
}

// All of a result that needs no side input. `partner` is the z of the column 8 further.
DEVICE REAL before_side(int activation, REAL z, REAL partner) {
  return GATED ? gated(activation, z, partner) : SIDE == RESIDUAL ? activate(activation, z) : z;
}

// The operands of a product that has `n` columns.
struct Epilogue {
  const EpiloguePointers& pointers;
  const EpilogueSteps& steps;
  u32 n;

  template <class T> DEVICE char* at(Operand operand, u32 row, u32 column) const {
    return pointers.of[operand] + row * steps.row[operand] +
           column * (STRIDED ? steps.column[operand] : i64(sizeof(T)));
  }

  // What does not exist is `otherwise`.
  template <class T>
  DEVICE Loaded<T> load(Operand operand, u32 row, u32 column, bool exists, Loaded<T> otherwise) const {
    if (present<T> && exists && pointers.of[operand])
      otherwise.bits = read_element<typename Loaded<T>::Bits>(at<T>(operand, row, column));
    return otherwise;
  }

  template <class T> DEVICE void store(Operand operand, u32 row, u32 column, REAL value) const {
    if constexpr (present<T>) write_element(at<T>(operand, row, column), round_to<T>(value));
  }

  // Adding -0 changes no bit.
  DEVICE Loaded<SIDE_T> side(u32 row, u32 column, bool exists) const {
    return load<SIDE_T>(SIDE_INPUT, row, column, exists && column < n, {Loaded<SIDE_T>::NEGATIVE_ZERO});
  }

  // `half` is column / 8 % 2, which most callers know at compile time.
  template <bool HAS_FACTORS> DEVICE Column column(const float* factors, u32 group, u32 column, u32 half) const {
    const bool exists = column < n, is_up = GATED && half;
    return {HAS_FACTORS && exists ? factors[column] : 1,
            load<BIAS_T>(BIAS, group, result_column(column), exists && !is_up, {}),
            load<UP_BIAS_T>(UP_BIAS, group, result_column(column), exists && is_up, {}), is_up};
  }
};

// The results in `column` and `column + 8` of up to ROWS rows, which one lane holds. Making it loads the side input, so
// a kernel that does so before its main loop hides that latency.
template <u32 ROWS> struct Quad {
  Loaded<SIDE_T> sides[2][ROWS];

  Quad() = default;
  DEVICE Quad(const Epilogue& epilogue, u32 row, u32 end_row, u32 column) {
    each([&](u32 half, u32 r) { sides[half][r] = epilogue.side(row + r, column + 8 * half, row + r < end_row); });
  }

  template <class Work> static DEVICE void each(Work work) {
    UNROLL
    for (u32 i = 0; i < 2 * ROWS; ++i) work(i / ROWS, i % ROWS);
  }

  // `z` is by half and row. The second result, if there is one, is z itself.
  DEVICE void store(const Epilogue& epilogue, int activation, u32 row, u32 end_row, u32 column,
                    const REAL (&z)[2][2]) const {
    REAL results[2][ROWS];
    with_activation(activation, [&](int known) {
      each([&](u32 half, u32 r) {
        results[half][r] = with_side(known, before_side(known, z[half][r], z[1][r]), sides[half][r].value());
      });
    });
    each([&](u32 half, u32 r) {
      const u32 own = column + 8 * half;
      if (row + r >= end_row || own >= epilogue.n) return;
      epilogue.store<SECOND_T>(SECOND_RESULT, row + r, own, z[half][r]);
      if (!GATED || !half) epilogue.store<OUT_T>(OUT, row + r, result_column(own), results[half][r]);
    });
  }
};
