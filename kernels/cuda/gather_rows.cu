// Copies each token's inputs to the rows of its experts: values in bf16, or codes in e4m3 and their scale.
//
// Given:  SLOTS.
// Work:   a block per token, 16 bytes to a thread.
#include "routes.cuh"
#include "input.cuh"

constexpr int THREADS = 256;

struct GatherArguments {
  const Choice* choices;
  const uint4* by_token;
  uint4* by_expert;
  const float* token_scales;  // or null
  float* sorted_scales;
  int row_bytes;
  Input norm;  // for its squares
};

KERNEL(THREADS) gather_rows(GatherArguments arguments) {
  const auto& [choices, by_token, by_expert, token_scales, sorted_scales, row_bytes, norm] = arguments;
  // In this order, so that the kernels after this one may read the routes before their own waits.
  wait_for_previous_kernel();
  let_next_kernel_start();
  int rows[SLOTS];
  UNROLLED_FOR (int slot = 0; slot < SLOTS; slot++) rows[slot] = choices[blockIdx.x * SLOTS + slot].row;
  if (rows[0] < 0) return;
  if (token_scales && threadIdx.x < SLOTS)
    sorted_scales[choices[blockIdx.x * SLOTS + threadIdx.x].row] = token_scales[blockIdx.x];
  float scale = 0;
  if (norm.squares) {
#pragma unroll 1
    for (int part = threadIdx.x; part < norm.parts; part += THREADS)
      scale += norm.squares[blockIdx.x * norm.parts + part];
    scale = rsqrtf(block_sum(scale) * norm.inverse_width + norm.epsilon);
  }

#pragma unroll 1
  for (int run = threadIdx.x; run < row_bytes / 16; run += THREADS) {
    uint4 values = by_token[u64(blockIdx.x) * (row_bytes / 16) + run];
    if (norm.squares) {
      float wide[8];
      widen(values, wide);
      UNROLLED_FOR (int i = 0; i < 8; i++) wide[i] *= scale;
      values = to_bf16x8(wide);
    }
    UNROLLED_FOR (int slot = 0; slot < SLOTS; slot++) by_expert[u64(rows[slot]) * (row_bytes / 16) + run] = values;
  }
}
