// How a matrix is stored, and how its codes become bf16 in registers. One layout serves every kernel.
//
// Given:  FORMAT; GROUP, the columns that share a scale (0 if a row has at most one); FINE_SCALES, whether any
//         group's scale has more bits than a bf16.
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
//         zero point. An FP4 scale is a power of two, and only its exponent is kept.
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

template <int BYTES> struct Unsigned {
  using Type = u32;
};
template <> struct Unsigned<1> {
  using Type = u8;
};
using Scale = Unsigned<FORMAT == Fp4 ? 1 : 4>::Type;

// The scales of rows g and g + 8.
struct alignas(2 * sizeof(Scale)) ScalePair {
  Scale top, bottom;
};

// What a linear layer writes.
enum Output { ToBf16, ToGated, ToF32, ToStream };

struct Matrix {
  u8* codes;
  Scale* group_scales;
  float* row_scales;  // for codes without groups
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
    return GROUP == 0 && FORMAT != Bf16 ? row_scales[row] * CODE_UNIT : WEIGHT_UNIT;
  }
  INLINE float row_bias(int row) const { return bias ? bias[row] : 0.0f; }
};

// Pair `i` of a word of FP4 codes, 2^126 times too small.
INLINE bf16x2 shrunken_fp4_pair(u32 codes, int i) {
  if (i < 3) return codes << 3 * i & 0x81c081c0;
  return mask_and_flip(codes << 1, 0x80008000, mask_and_flip(codes >> 5, 0x01000100, codes >> 4 & 0x00c000c0));
}

// The bits of a half that hold FP4 code `code` as pair `i`.
INLINE u32 place_fp4(u32 code, int i) {
  const u32 sign = code >> 3, magnitude = code & 7;
  return i < 3 ? (sign << 15 | magnitude << 6) >> 3 * i : sign << 14 | magnitude >> 2 << 13 | (magnitude & 3) << 10;
}

// Turns the codes of one group into bf16.
struct Unpacker {
  static constexpr bf16x2 TWO_TO_127 = 0x7f007f00, TWO_TO_123 = 0x7d007d00, TWO_TO_118 = 0x7a807a80,
                          MINUS_TWO = 0xc000c000;
  float scale;
  bf16x2 minus_zero, coarse_scale, fine_scale, grown_scale;

  INLINE explicit Unpacker(u32 stored_scale) {
    scale = __uint_as_float(FORMAT == Fp4 ? stored_scale << 23 : stored_scale & ~ZERO_POINT_BITS) * CODE_UNIT;
    minus_zero = mul_bf16x2((stored_scale & ZERO_POINT_BITS) * 0x00010001, TWO_TO_127 | 0x80008000);
    coarse_scale = to_bf16x2(scale, scale);
    // Finite for FP8 weights up to 100,000.
    grown_scale = mul_bf16x2(coarse_scale, FORMAT == Fp4 ? TWO_TO_118 : TWO_TO_120);
    fine_scale = to_bf16x2(scale - low(coarse_scale), scale - low(coarse_scale));
  }

  // Pair `i` of a word without its scale, exactly. Read as a bf16, any integer n up to 256 is n * 2^-133: so a mask
  // and one multiply-add convert a code and take off its zero point, and a high nibble needs no shift of its own.
  INLINE bf16x2 unscaled(u32 codes, int i) const {
    if constexpr (FORMAT == Int4) {
      return fma_bf16x2((codes >> i / 2 * 8) & (i % 2 ? 0x00f000f0 : 0x000f000f), i % 2 ? TWO_TO_123 : TWO_TO_127,
                        minus_zero);
    }
    if constexpr (FORMAT == Int8)
      return fma_bf16x2(mask_and_flip(codes >> 8 * i, 0x00ff00ff, 0x00800080), TWO_TO_127, MINUS_TWO);
    if constexpr (FORMAT == Fp8) return widen_fp8_pair(codes, i);
    return codes;
  }

  // The same with its group's scale, rounded once.
  INLINE bf16x2 scaled(u32 codes, int i) const {
    if constexpr (GROUP == 0) return unscaled(codes, i);
    if constexpr (FORMAT == Fp8 && !FINE_SCALES) return mul_bf16x2(shrunken_fp8_pair(codes, i), grown_scale);
    if constexpr (FORMAT == Fp4) return mul_bf16x2(shrunken_fp4_pair(codes, i), grown_scale);
    const bf16x2 pair = unscaled(codes, i);
    return FINE_SCALES ? fma_bf16x2(pair, coarse_scale, mul_bf16x2(pair, fine_scale)) : mul_bf16x2(pair, coarse_scale);
  }

  // Run `i` of a chunk: eight consecutive columns.
  template <bool SCALED = true> INLINE uint4 run(uint4 chunk, int i) const {
    const auto pair = [&](u32 codes) { return SCALED ? scaled(codes, i) : unscaled(codes, i); };
    return {pair(chunk.x), pair(chunk.y), pair(chunk.z), pair(chunk.w)};
  }
};
