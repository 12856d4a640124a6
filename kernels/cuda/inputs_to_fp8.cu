// Quantizes a linear layer's inputs to e4m3 for the FP8 tensor cores.
//
// Given:  COLUMNS, a multiple of 128; THREADS; GROUP, the columns of a token that share a scale (0 for all).
// Work:   a block per token keeps the row in registers. Each 16 columns are shuffled as a chunk of FP8 weights is,
//         so that the two meet byte for byte.
#include "common.cuh"

constexpr int CHUNKS = COLUMNS / 16, GROUP_CHUNKS = GROUP > 0 ? GROUP / 16 : CHUNKS;
constexpr int ROUNDS = ceil_div(CHUNKS, THREADS);

struct ToFp8Arguments {
  const bf16* from;
  int from_stride;
  uint4* to;
  float* token_scales;  // [group][token]
  int scale_stride;
};

KERNEL(THREADS) inputs_to_fp8(ToFp8Arguments arguments) {
  const auto& [from, from_stride, to, token_scales, scale_stride] = arguments;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const uint4* row = (const uint4*)(from + u64(blockIdx.x) * from_stride);
  uint4 runs[ROUNDS][2];
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    UNROLLED_FOR (int i = 0; i < 2; i++) runs[r][i] = row[2 * min(int(threadIdx.x) + r * THREADS, CHUNKS - 1) + i];
  }
  float largest[ROUNDS] = {}, of_row = 0;
  UNROLLED_FOR (int i = 0; i < ROUNDS * 8; i++) {
    const bf16x2 pair = word(runs[i / 8][i / 4 % 2], i % 4);
    largest[i / 8] = fmaxf(largest[i / 8], fmaxf(fabsf(low(pair)), fabsf(high(pair))));
    of_row = fmaxf(of_row, largest[i / 8]);
  }
  if (GROUP == 0) of_row = block_max(of_row);

  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    const int chunk = threadIdx.x + r * THREADS;
    const float scale = fp8_scale(GROUP > 0 ? warp_max<1, GROUP / 16>(largest[r]) : of_row);
    const float inverse = 1 / scale;
    if (chunk < CHUNKS && chunk % GROUP_CHUNKS == 0)
      token_scales[chunk / GROUP_CHUNKS * scale_stride + blockIdx.x] = scale;
    const auto codes = [&](int t) {
      const float4 v = widen(uint2{word(runs[r][0], t), word(runs[r][1], t)}) * inverse;
      return to_fp8_pairs(v.x, v.y, v.z, v.w);
    };
    if (chunk < CHUNKS) to[u64(blockIdx.x) * CHUNKS + chunk] = {codes(0), codes(1), codes(2), codes(3)};
  }
}
