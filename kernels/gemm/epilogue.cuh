// What follows a quantized product: out = activation(alpha * factor * sum + bias) + residual. Settings:
//   RESULT_T  the 16-bit type of the residual, and of out unless that is float32
//   GATED     1 if rows r and r + 8 of each slab are a gate and its up projection. They give one result,
//             activation(gate) * up, so out is half as wide as the product. There is then no residual.
#pragma once
#include "common/activations.cuh"

enum FloatType { FLOAT32, FLOAT16, BFLOAT16 };  // as in pycublaslt/routes/own_kernels.py

struct EpiloguePointers {
  const float* factors;
  const char *bias, *up_bias;  // or null; if GATED, the first is the gate's
  const u16* residual;         // or null
  char* out;
};

struct EpilogueOptions {
  u32 out_pitch, residual_pitch;  // in elements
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

DEVICE u16 load_residual(const EpiloguePointers& at, const EpilogueOptions& options, u32 row, u32 column, bool exists) {
  return !GATED && exists && at.residual ? at.residual[u64(row) * options.residual_pitch + column] : 0;
}

DEVICE void store_result(const EpiloguePointers& at, const EpilogueOptions& options, u32 row, u32 column,
                         float activated, u16 residual) {
  RESULT_T addend;
  memcpy(&addend, &residual, sizeof(addend));
  const u64 index = u64(row) * options.out_pitch + result_column(column);
  if (options.out_is_float32) reinterpret_cast<float*>(at.out)[index] = activated;
  else reinterpret_cast<RESULT_T*>(at.out)[index] = RESULT_T(activated + float(addend));
}
