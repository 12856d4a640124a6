// Weights on their way into a matrix.
#pragma once
#include "common.cuh"

constexpr int SCALE_BLOCK = 128;  // the rows and columns that share a scale, for FP8 in blocks

// A row of Codes has a byte for each. In Records, what each group stores follows them, and `width` counts both.
enum Kind { StoredBf16, StoredF16, StoredF32, Random, Codes, Records };

// Row-major weights, of which the columns from `first_column` on are kept.
struct Source {
  const void* values;
  float* block_scales;  // for FP8 in blocks
  u64 seed;
  u64 first_random_row;
  int kind, rows, width, first_column, columns;
  int int4_group;
  float deviation;

  INLINE float& block_scale(int row, int column) const {
    return block_scales[row / SCALE_BLOCK * ceil_div(width, SCALE_BLOCK) + column / SCALE_BLOCK];
  }

  INLINE float value(int row, int column) const {
    const u64 at = u64(row) * width + column;
    if (kind == StoredBf16) return low(((const u16*)values)[at]);
    if (kind == StoredF32) return ((const float*)values)[at];
    if (kind == StoredF16) return widen_half(((const u16*)values)[at]);
    const float value = float(int(hash(hash(seed, 0), first_random_row * width + at) >> 32)) / 2147483648.0f;
    return low(to_bf16(value * (deviation * 1.7320508f)));
  }
};

// `zeros` is the sum of each weight times zero: NaN if any is not finite, which then shows in the results.
INLINE float usable(float scale, float zeros) { return (scale >= 1.17549435e-38f ? scale : 1.0f) + zeros; }
