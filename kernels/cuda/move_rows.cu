// Copies each token's inputs to the rows of its experts, or with COMBINES adds up those rows' results by their weights.
//
// Given:  SLOTS; COMBINES.
// Work:   a block per token, eight columns to a thread.
// Order:  a token's slots are added in order.
#include "routes.cuh"
#include "input.cuh"

constexpr int THREADS = 256;

struct MoveArguments {
  const Choice* choices;
  uint4* by_token;  // bf16, or f32 if it combines
  uint4* by_expert;
  int stride;
  Input norm;  // for its squares
};

KERNEL(THREADS) move_rows(MoveArguments arguments) {
  const auto& [choices, by_token, by_expert, stride, norm] = arguments;
  // In this order, so that the product after this one may read the list of tiles before its own wait.
  wait_for_previous_kernel();
  let_next_kernel_start();
  Choice mine[SLOTS];
  UNROLLED_FOR (int slot = 0; slot < SLOTS; slot++) mine[slot] = choices[blockIdx.x * SLOTS + slot];
  const bool is_real = mine[0].expert >= 0;
  float scale = 0;
  if (!COMBINES && norm.squares) {
#pragma unroll 1
    for (int part = threadIdx.x; part < norm.parts; part += THREADS)
      scale += norm.squares[blockIdx.x * norm.parts + part];
    scale = rsqrtf(block_sum(scale) * norm.inverse_width + norm.epsilon);
  }

#pragma unroll 1
  for (int run = threadIdx.x; run < stride / 8; run += THREADS) {
    const u64 at = u64(blockIdx.x) * (stride / 8) + run;
    uint4* column = by_expert + run;
    if constexpr (COMBINES) {
      float sums[8] = {}, values[8];
      UNROLLED_FOR (int slot = 0; slot < SLOTS; slot++) {
        widen(is_real ? column[u64(mine[slot].row) * (stride / 8)] : uint4{}, values);
        UNROLLED_FOR (int i = 0; i < 8; i++) sums[i] = fmaf(values[i], mine[slot].weight, sums[i]);
      }
      ((float4*)by_token)[2 * at] = {sums[0], sums[1], sums[2], sums[3]};
      ((float4*)by_token)[2 * at + 1] = {sums[4], sums[5], sums[6], sums[7]};
    } else if (is_real) {
      uint4 values = by_token[at];
      if (norm.squares) {
        float wide[8];
        widen(values, wide);
        UNROLLED_FOR (int i = 0; i < 8; i++) wide[i] *= scale;
        values = to_bf16x8(wide);
      }
      UNROLLED_FOR (int slot = 0; slot < SLOTS; slot++) column[u64(mine[slot].row) * (stride / 8)] = values;
    }
  }
}
