// x = cap * tanh(x / cap), in place.
//
// Work:   a thread takes four values. Logits were just written, so they come from L2.
#include "common.cuh"

struct CapArguments {
  float4* values;
  u64 quads;
  float cap;
};

KERNEL(256) soft_cap(CapArguments arguments) {
  const auto& [values, quads, cap] = arguments;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u64 at = u64(blockIdx.x) * 256 + threadIdx.x;
  if (at >= quads) return;
  const float4 x = values[at] * (1 / cap);
  values[at] = float4{tanhf(x.x), tanhf(x.y), tanhf(x.z), tanhf(x.w)} * cap;
}
