// Chooses the scale of each block of weights that is to become FP8. Runs at load only.
//
// Work:   a block of threads per block of weights, a column to a thread. The scale is a bf16, as in quantize.rs.
#include "source.cuh"

KERNEL(SCALE_BLOCK) scale_blocks(Source source) {
  const int first_row = blockIdx.y * SCALE_BLOCK,
            column = min(blockIdx.x * SCALE_BLOCK + threadIdx.x, source.width - 1);
  float largest = 0, zeros = 0;
#pragma unroll 8
  for (int row = first_row; row < min(first_row + SCALE_BLOCK, source.rows); row++) {
    const float value = source.value(row, column);
    largest = fmaxf(largest, fabsf(value)), zeros += value * 0;
  }
  const float scale = usable(low(to_bf16(block_max(largest) / 448)), block_sum(zeros));
  if (threadIdx.x == 0) source.block_scale(first_row, column) = scale;
}
