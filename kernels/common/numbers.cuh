// Element types and the conversions between them.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// The type of an operand that this specialisation does not have.
struct Absent {};
template <class T> constexpr bool present = !same<T, Absent>;

template <class Real, class T> DEVICE Real widen(T value) {
  if constexpr (same<T, double> || same<T, int>) return Real(value);
  else return Real(float(value));
}

// To nearest. FP8 and integers saturate, while 16-bit floats overflow to infinity.
template <class T, class Real> DEVICE T round_to(Real value) {
  if constexpr (same<T, i8> || same<T, u8> || same<T, int>) {
    constexpr int LOW = same<T, i8> ? -128 : 0, HIGH = same<T, i8> ? 127 : 255;
    const int whole = value != value ? 0 : same<Real, double> ? __double2int_rn(value) : __float2int_rn(value);
    return same<T, int> ? whole : min(max(whole, LOW), HIGH);
  } else if constexpr (same<T, double>) {
    return value;
  } else {
    return T(float(value));
  }
}

// Two at once, which is one instruction for the narrow floats.
template <class T, class Real> DEVICE void round_pair(T* to, Real first, Real second) {
  const auto put = [to](auto pair) { memcpy(to, &pair, 2 * sizeof(T)); };
  const float2 both = {float(first), float(second)};
  if constexpr (same<T, __half>) put(__float22half2_rn(both));
  else if constexpr (same<T, __nv_bfloat16>) put(__float22bfloat162_rn(both));
  else if constexpr (same<T, __nv_fp8_e4m3>) put(__nv_fp8x2_e4m3(both));
  else if constexpr (same<T, __nv_fp8_e5m2>) put(__nv_fp8x2_e5m2(both));
  else to[0] = round_to<T>(first), to[1] = round_to<T>(second);
}

// Magnitudes order as their bits do, with NaN above infinity, so an integer maximum keeps a NaN.
DEVICE u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }

template <class Real> DEVICE Real warp_sum(Real value) {
  UNROLL
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

DEVICE u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  UNROLL
  for (int distance = 16; distance; distance /= 2) value = max(value, __shfl_xor_sync(~0u, value, distance));
  return value;
#endif
}
