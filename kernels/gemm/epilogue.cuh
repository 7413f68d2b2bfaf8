// What follows a product of our kernels. With z = alpha * factor * sum + bias, the setting SIDE says what the side
// input is, an array like out, and so what out is:
//   RESIDUAL  activation(z) + side, which may be absent
//   GATE      activation(side) * z
//   SAVED     slope(side) * z, for a saved pre-activation
// Further settings:
//   RESULT_T  the 16-bit type of the side input, and of out unless that is float32
//   GATED     1 if rows r and r + 8 of each slab are a gate and its up projection. They give one result,
//             activation(gate) * up, so out is half as wide as the product. There is then no side input.
#pragma once
#include "common/activations.cuh"

enum FloatType { FLOAT32, FLOAT16, BFLOAT16 };  // these two as in pycublaslt/routes/own_kernels.py
enum Side { RESIDUAL, GATE, SAVED };

struct EpiloguePointers {
  const float* factors;
  const char *bias, *up_bias;  // or null; if GATED, the first is the gate's
  const u16* side;             // or null
  char* out;
};

struct EpilogueOptions {
  u32 out_pitch, side_pitch;  // in elements
  u32 bias_type, out_is_float32;
};

// Where a column of the product goes in the result.
DEVICE u32 result_column(u32 column) { return GATED ? column / 16 * 8 + column % 8 : column; }

// The inputs for one column of the product. They are kept as loaded, since converting them would wait for the load.
struct ColumnInputs {
  float factor;
  u32 bias;

  DEVICE void load(const EpiloguePointers& at, const EpilogueOptions& options, u32 column, bool exists) {
    factor = FACTORS && exists ? at.factors[column] : 1;
    bias = 0;
    const char* biases = GATED && column % 16 >= 8 ? at.up_bias : at.bias;
    const u32 index = result_column(column);
    if (exists && biases && options.bias_type == FLOAT32) bias = reinterpret_cast<const u32*>(biases)[index];
    if (exists && biases && options.bias_type != FLOAT32) bias = reinterpret_cast<const u16*>(biases)[index];
  }

  DEVICE float wide_bias(const EpilogueOptions& options) const {
    return options.bias_type == FLOAT16 ? float(__ushort_as_half(bias))
                                        : __uint_as_float(options.bias_type == FLOAT32 ? bias : bias << 16);
  }
};

// An absent one is -0, whose addition changes no bit.
DEVICE u16 load_side(const EpiloguePointers& at, const EpilogueOptions& options, u32 row, u32 column, bool exists) {
  return !GATED && exists && at.side ? at.side[u64(row) * options.side_pitch + column] : 0x8000;
}

// `value` has its activation already if the side input is a residual. The addition never fuses with that, so that every
// way of storing a result gives the same bits.
DEVICE float with_side(int activation, float value, float side) {
  return SIDE == RESIDUAL ? __fadd_rn(value, side)
                          : value * (SIDE == GATE ? activate(activation, side) : slope(activation, side));
}

DEVICE void store_result(const EpiloguePointers& at, const EpilogueOptions& options, u32 row, u32 column,
                         int activation, float value, u16 side_bits) {
  RESULT_T side;
  memcpy(&side, &side_bits, sizeof(side));
  const u64 index = u64(row) * options.out_pitch + result_column(column);
  if (options.out_is_float32) reinterpret_cast<float*>(at.out)[index] = value;
  else reinterpret_cast<RESULT_T*>(at.out)[index] = RESULT_T(with_side(activation, value, float(side)));
}
