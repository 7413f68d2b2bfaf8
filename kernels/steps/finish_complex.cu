// out = alpha * source + beta * c + bias + residual on complex numbers, for any strides. A null operand is left out,
// except that the call's beta then stands for BETA. Any that is read may be conjugated, and a source smaller than out
// is padded with zeros. A thread takes one element.
//
// Settings: ELEMENT_T (float2 or double2), and AXES for the number of axes.
#include "common/runs.cuh"
#include "ptx/pdl.cuh"

constexpr int THREADS = 256;
enum Role { SOURCE, ALPHA, C, BETA, BIAS, RESIDUAL, OUT, ROLES };
using Complex = ELEMENT_T;
using Part = decltype(Complex::x);

struct Arguments {
  char* base[ROLES];
  double alpha, beta;  // beta's real and imaginary part
  i64 sizes[AXES], elements, source_rows, source_columns;
  struct {
    i64 steps[AXES], conjugated;
  } layouts[ROLES];
};

DEVICE char* address_of(const Arguments& args, Role role, const i64* index) {
  char* address = args.base[role];
  UNROLL
  for (int axis = 0; axis < AXES; ++axis) address += index[axis] * args.layouts[role].steps[axis];
  return address;
}

DEVICE Complex load(const Arguments& args, Role role, const i64* index) {
  Complex value = read_element<Complex>(address_of(args, role, index));
  if (args.layouts[role].conjugated) value.y = -value.y;
  return value;
}

DEVICE Complex times(Complex p, Complex q) { return {p.x * q.x - p.y * q.y, p.x * q.y + p.y * q.x}; }

extern "C" __global__ void __launch_bounds__(THREADS) finish_complex(const __grid_constant__ Arguments args) {
  u64 element = u64(blockIdx.x) * THREADS + threadIdx.x;
  wait_for_previous_kernel();
  if (element >= args.elements) return;
  i64 index[AXES];
  UNROLL
  for (int axis = AXES - 1; axis > 0; --axis) {
    index[axis] = element % args.sizes[axis];
    element /= args.sizes[axis];
  }
  index[0] = element;

  Complex value = {};
  const auto add = [&](Complex term) { value.x += term.x, value.y += term.y; };
  if (args.base[SOURCE] && index[AXES - 2] < args.source_rows && index[AXES - 1] < args.source_columns)
    value = load(args, SOURCE, index);
  if (args.base[ALPHA]) value = times(load(args, ALPHA, index), value);
  const Complex beta = args.base[BETA] ? load(args, BETA, index) : Complex{Part(args.alpha), Part(args.beta)};
  if (args.base[C] && (beta.x != 0 || beta.y != 0)) add(times(beta, load(args, C, index)));
  if (args.base[BIAS]) add(load(args, BIAS, index));
  if (args.base[RESIDUAL]) add(load(args, RESIDUAL, index));
  char* out = address_of(args, OUT, index);
  if (BYTEWISE) write_element(out, value.x), write_element(out + sizeof(Part), value.y);
  else *reinterpret_cast<Complex*>(out) = value;
}
