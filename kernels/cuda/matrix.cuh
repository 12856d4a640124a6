// How a matrix is stored. One layout serves every kernel.
//
// Given:  FORMAT; GROUP, the columns that share a scale (0 if a row has at most one); FINE_SCALES, whether any
//         group's scale has more bits than a bf16; FACTORS and the other macros of record.cuh.
// Layout: [panel of 64 rows][step][8 atoms]. A step is the columns that fill an atom's 64 bytes: 32, 64 or 128.
//         So 16 rows of a step are 1 KB in one piece, and a panel's steps are one bulk copy.
// Chunk:  16 bytes hold PAIRS runs of eight consecutive columns. Word t holds columns 2t and 2t + 1 of every run,
//         run i in bits [b i, b i + b) of its two halves, for b-bit codes:
//             int4    word t:  | 3' 2' 1' 0' | 3 2 1 0 |     i is column 8i + 2t, i' the column after it
//         A lane that loads a whole chunk, and one that gets word t of it from ldmatrix, both unpack pairs of
//         columns with a shift and a mask.
//         An FP4 code's sign and three bits of magnitude lie where one shift puts them in a bf16's:
//             fp4     a half:  | s0 s3 3 s1 3 3 s2 0 0 0 1 1 1 2 2 2 |
// Scales: [panel][group][tile of 16 rows][g][rows g and g + 8], as f32. An int4 scale's low five bits are its
//         zero point. An FP4 scale is a power of two, and only its exponent is kept. GGUF's and NVFP4's
//         weights have a record in the place of a scale, and a step as their group.
// Gated:  in every 16 rows, the first eight are gate rows and the others their up rows, so a lane holds both.
#pragma once
#include "common.cuh"

enum Format { Bf16, Int8, Fp8, Int4, Fp4 };

constexpr int PAIRS = FORMAT == Bf16 ? 1 : FORMAT >= Int4 ? 4 : 2;
constexpr int CHUNK_COLUMNS = 8 * PAIRS;
constexpr int STEP_COLUMNS = 4 * CHUNK_COLUMNS;
constexpr int GROUP_COLUMNS = larger(GROUP, 1);  // safe to divide by
constexpr int PANEL_ROWS = 64;
constexpr int PANEL_STEP_BYTES = 8 * ATOM_BYTES;
constexpr u32 ZERO_POINT_BITS = FORMAT == Int4 ? 31 : 0;

// Integer codes are unpacked to 1/64 of their value; their scales make up for it.
constexpr float CODE_UNIT = FORMAT == Int4 || FORMAT == Int8 ? 64.0f : 1.0f;

// FP4 weights are unpacked to 1/256 of their value, which leaves room for scales up to 512.
constexpr float WEIGHT_UNIT = FORMAT == Fp4 ? 256.0f : 1.0f;

#if FACTORS
#include "record.cuh"
using Scale = Record;
#elif FORMAT == 4
using Scale = u8;
#else
using Scale = u32;
#endif

// The scales of rows g and g + 8.
struct alignas(2 * alignof(Scale)) ScalePair {
  Scale top, bottom;
};

// What a linear layer writes.
enum Output { ToBf16, ToGated, ToF32, ToStream };

struct Matrix {
  u8* codes;
  Scale* group_scales;
  float* row_scales;  // or null
  float* bias;        // or null
  int rows;           // padded to 128
  int columns;        // padded to 64 for bf16, else to 128

  INLINE u8* chunk(int row, int chunk) const {
    const u64 step = u64(row / PANEL_ROWS) * (columns / STEP_COLUMNS) + chunk / 4;
    return codes + step * PANEL_STEP_BYTES + row % PANEL_ROWS / 8 * ATOM_BYTES + atom_offset(row % 8, chunk % 4);
  }
  INLINE Scale* group_scale(int row, int column) const {
    const u64 group = u64(row / PANEL_ROWS) * (columns / GROUP_COLUMNS) + column / GROUP_COLUMNS;
    return group_scales + group * PANEL_ROWS + row % PANEL_ROWS / 16 * 16 + row % 8 * 2 + row % 16 / 8;
  }
  INLINE float row_scale(int row) const {
    return (FORMAT != Bf16 && row_scales ? row_scales[row] : 1.0f) * (GROUP == 0 ? CODE_UNIT : WEIGHT_UNIT);
  }
  INLINE float row_bias(int row) const { return bias ? bias[row] : 0.0f; }
};
