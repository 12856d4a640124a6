// out = RMSNorm(out) * silu(z), head by head, for the tokens of long runs.
//
// Given:  the heads.
// Work:   a block takes one value head of one chunk; half a warp takes four tokens.
// Bytes:  6 per value.
#include "delta.cuh"

KERNEL(128) delta_finish(ChunkArguments arguments) {
  const Delta& layer = arguments.layer;
  const Chunk chunk = arguments.chunks[blockIdx.x / VALUE_HEADS];
  const int head = blockIdx.x % VALUE_HEADS, first = threadIdx.x / 16 * 4, column = threadIdx.x % 16 * 8;
  const int first_row = layer.runs[chunk.run].first_row + chunk.start;
  wait_for_previous_kernel();
  let_next_kernel_start();

  float out[4][8], z[4][8];
  UNROLLED_FOR (int i = 0; i < 4; i++) {
    const bool within = first + i < chunk.tokens;
    const int row = first_row + first + i;
    widen(within ? *(const uint4*)(layer.result(row, head) + column) : uint4{}, out[i]);
    widen(within ? *(const uint4*)(layer.row(row) + CHANNELS + head * SIZE + column) : uint4{}, z[i]);
  }
  UNROLLED_FOR (int i = 0; i < 4; i++) {
    float squares = 0;
    UNROLLED_FOR (int c = 0; c < 8; c++) squares = fmaf(out[i][c], out[i][c], squares);
    const float scale = rsqrtf(warp_sum<1, 16>(squares) / SIZE + layer.epsilon);
    UNROLLED_FOR (int c = 0; c < 8; c++)
      out[i][c] = gated<Silu>(z[i][c], out[i][c] * scale * layer.norm_weights[column + c]);
    if (first + i < chunk.tokens) *(uint4*)(layer.result(first_row + first + i, head) + column) = to_bf16x8(out[i]);
  }
}
