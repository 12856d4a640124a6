// Finishes a linear layer whose sums lie in f32 pieces: adds the splits of K in order, then applies the gate.
//
// Given:  GATE: 0 for none, 1 for gate and up interleaved by eight, 2 for up `up_offset` columns after gate;
//         ACTIVATION; TO_F32.
// Work:   a thread takes four columns of one token. It also copies between f32 matrices of any alignment.
#include "common.cuh"

struct SumArguments {
  const float* from;
  void* to;
  int from_stride, to_stride, splits, up_offset, width;
};

KERNEL(256) sum_splits(SumArguments arguments) {
  auto [from, to, from_stride, to_stride, splits, up_offset, width] = arguments;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int column = (blockIdx.y * 256 + threadIdx.x) * 4, token = blockIdx.x;
  if (column >= width) return;

  from += u64(token) * from_stride + (GATE == 1 ? column / 8 * 16 + column % 8 : column);
  float4 sum = {}, up = {};
#pragma unroll 4
  for (int split = 0; split < splits; split++, from += u64(gridDim.x) * from_stride) {
    sum = sum + *(const float4*)from;
    if (GATE) up = up + *(const float4*)(from + (GATE == 1 ? 8 : up_offset));
  }
  if (GATE) sum = gated<ACTIVATION>(sum, up);

  const u64 at = u64(token) * to_stride + column;
  if (!TO_F32 && column + 4 <= width && u64(to) % 8 == 0) {
    *(uint2*)((bf16*)to + at) = to_bf16x4(sum);
    return;
  }
  const float values[4] = {sum.x, sum.y, sum.z, sum.w};
  UNROLLED_FOR (int i = 0; i < 4; i++) {
    if (column + i >= width) break;
    if (TO_F32) ((float*)to)[at + i] = values[i];
    else ((bf16*)to)[at + i] = to_bf16(values[i]);
  }
}
