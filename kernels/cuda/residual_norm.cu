// stream += update, then out = RMSNorm(stream), in one pass.
//
// Given:  WIDTH and its padded STRIDE; THREADS; MODE; BF16_UPDATE.
// Work:   a block per token keeps the row in registers. The update is the sum, in order, of `parts` matrices:
//         the splits of a product, or the shares of the ranks.
// Bytes:  10 per value, and 2 or 4 more for each part.
#include "common.cuh"

enum Mode {
  Add,
  Start,   // the stream begins as the update
  Select,  // no update: token i of the output is token rows[i] of the stream
};

constexpr int QUADS = STRIDE / 4;
constexpr int ROUNDS = ceil_div(QUADS, THREADS);

KERNEL(THREADS)
residual_norm(float4* stream, const void* update, int parts, const int* rows, const float4* weights, float epsilon,
              uint2* out) {
  let_next_kernel_start();
  const auto quad = [](int round) { return min(int(threadIdx.x) + round * THREADS, QUADS - 1); };
  const auto mine = [](int round) { return QUADS % THREADS == 0 || threadIdx.x + round * THREADS < QUADS; };
  float4 scales[ROUNDS], values[ROUNDS] = {};
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) scales[r] = weights[quad(r)];
  stream += u64(MODE == Select ? rows[blockIdx.x] : blockIdx.x) * QUADS;
  wait_for_previous_kernel();

  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (MODE != Start && mine(r)) values[r] = stream[quad(r)];
  }
  if constexpr (MODE != Select) {
#pragma unroll 4
    for (int part = 0; part < (BF16_UPDATE ? 1 : parts); part++) {
      UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
        const u64 at = u64(part * gridDim.x + blockIdx.x) * QUADS + quad(r);
        values[r] = values[r] + (BF16_UPDATE ? widen(((const uint2*)update)[at]) : ((const float4*)update)[at]);
      }
    }
  }

  float squares = 0;
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (!mine(r)) continue;
    if (MODE != Select) stream[quad(r)] = values[r];
    const float4 square = values[r] * values[r];
    squares += (square.x + square.y) + (square.z + square.w);
  }
  const float scale = rsqrtf(block_sum(squares) / WIDTH + epsilon);
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (mine(r)) out[u64(blockIdx.x) * QUADS + quad(r)] = to_bf16x4(values[r] * scale * scales[r]);
  }
}
