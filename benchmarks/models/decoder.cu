// What an engine runs between a Llama decoder's linear layers, for one token. Fused layers need only the rotation.
#include <cuda_bf16.h>
using bf16 = __nv_bfloat16;
constexpr int HIDDEN = 4096, HEAD = 128, HEADS = 32, KV_HEADS = 8, INNER = 14336;

// hidden += update; normed = RMSNorm(hidden). One block of 1024 threads.
extern "C" __global__ void add_and_norm(bf16* hidden, const bf16* update, const bf16* gain, bf16* normed) {
  __shared__ float sums[32];
  float values[4], sum = 0;
  for (int i = 0; i < 4; ++i) {
    const int at = i * 1024 + threadIdx.x;
    hidden[at] = values[i] = float(hidden[at]) + float(update[at]);
    sum += values[i] * values[i];
  }
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = sums[threadIdx.x % 32];
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  for (int i = 0; i < 4; ++i) {
    const int at = i * 1024 + threadIdx.x;
    normed[at] = values[i] * rsqrtf(sum / HIDDEN + 1e-5f) * float(gain[at]);
  }
}

// Rotates q in place, and stores the rotated k and v last in the cache [2 * KV_HEADS, CONTEXT, HEAD]. A block a head.
extern "C" __global__ void rotate_and_cache(bf16* qkv, const float* angles, bf16* cache) {
  const int head = blockIdx.x, i = threadIdx.x;
  bf16* from = qkv + head * HEAD;
  bf16* to = head < HEADS ? from : cache + ((head - HEADS + 1) * CONTEXT - 1) * HEAD;
  float sine = 0, cosine = 1;
  if (head < HEADS + KV_HEADS) sincosf(angles[i], &sine, &cosine);
  const float low = from[i], high = from[i + HEAD / 2];
  to[i] = low * cosine - high * sine;
  to[i + HEAD / 2] = high * cosine + low * sine;
}

extern "C" __global__ void gate(const bf16* gate_and_up, bf16* gated) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float z = gate_and_up[i];
  gated[i] = z / (1 + __expf(-z)) * float(gate_and_up[INNER + i]);
}
