// gate = gelu(gate) * (scale * looked_up + RMSNorm(projected)): one layer's share of the per-layer inputs, let
// through by that layer's gate.
//
// Work:   a block per token; a row is a few hundred values.
#include "common.cuh"

constexpr int THREADS = 256;

struct LayerInputArguments {
  bf16* gate;
  const float* looked_up;
  const float* projected;
  const float* weights;
  int gate_stride, stride, width;
  float scale, epsilon;
};

KERNEL(THREADS) gate_layer_input(LayerInputArguments arguments) {
  auto [gate, looked_up, projected, weights, gate_stride, stride, width, scale, epsilon] = arguments;
  let_next_kernel_start();
  gate += u64(blockIdx.x) * gate_stride, looked_up += u64(blockIdx.x) * stride, projected += u64(blockIdx.x) * stride;
  wait_for_previous_kernel();
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += THREADS) squares = fmaf(projected[i], projected[i], squares);
  const float inverse_rms = rsqrtf(block_sum(squares) / width + epsilon);
  for (int i = threadIdx.x; i < width; i += THREADS)
    gate[i] = to_bf16(gated<GeluTanh>(low(gate[i]), scale * looked_up[i] + projected[i] * inverse_rms * weights[i]));
}
