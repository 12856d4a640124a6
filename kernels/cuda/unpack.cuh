// How a matrix's codes become bf16 in registers.
#pragma once
#include "matrix.cuh"

constexpr bf16x2 TWO_TO_127 = 0x7f007f00, TWO_TO_123 = 0x7d007d00, TWO_TO_118 = 0x7a807a80, MINUS_TWO = 0xc000c000;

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

// Minus a zero point, in the unit of unpacked codes.
INLINE bf16x2 minus(u32 zero) { return mul_bf16x2(zero * 0x00010001, TWO_TO_127 | 0x80008000); }

// Pair `i` of a word without its scale, exactly. Read as a bf16, any integer n up to 256 is n * 2^-133: so a mask and
// one multiply-add convert a code and take off its zero point, and a high nibble needs no shift of its own.
INLINE bf16x2 unscaled_pair(u32 codes, int i, bf16x2 minus_zero) {
  if constexpr (FORMAT == Int4) {
    return fma_bf16x2((codes >> i / 2 * 8) & (i % 2 ? 0x00f000f0 : 0x000f000f), i % 2 ? TWO_TO_123 : TWO_TO_127,
                      minus_zero);
  }
  if constexpr (FORMAT == Int8)
    return fma_bf16x2(mask_and_flip(codes >> 8 * i, 0x00ff00ff, 0x00800080), TWO_TO_127, MINUS_TWO);
  if constexpr (FORMAT == Fp8) return widen_fp8_pair(codes, i);
  return codes;
}

// Whether pairs can be had without their scale, which is then one number for the chunk.
constexpr bool SCALE_IS_APART = !FACTORS && FORMAT != Fp4;

#if FACTORS

// Turns the codes of one chunk into bf16. They are centred first, so that rounding a scale costs little.
struct Unpacker {
  static constexpr int CENTRE = FORMAT == Int4 ? 1 << CODE_BITS - 1 : 0;
  static constexpr float scale = 1;
  ChunkScale stored;
  bf16x2 scales[CHUNK_RUNS], centres[CHUNK_RUNS];

  INLINE explicit Unpacker(ChunkScale stored) : stored(stored) {
    UNROLLED_FOR (int run = 0; run < CHUNK_RUNS; run++) {
      if constexpr (FACTORS == Minifloats) {
        // Its exponent is stored with 16 added, and gets 118 more.
        scales[run] = __byte_perm(stored.factors[0], 0, 0x4040 + 0x0101 * run) * 16 + (127 - 16 + 118) * 0x00800080u;
      } else {
        const float step = stored.factor(run, 0, CODE_UNIT);
        const float centre = MINIMUMS ? fmaf(step, CENTRE / CODE_UNIT, stored.factor(run, 1, -1)) : 0.0f;
        scales[run] = to_bf16x2(step, step), centres[run] = MINIMUMS ? to_bf16x2(centre, centre) : 0x80008000;
      }
    }
  }

  // Takes the factors that lane `t` of this quad has worked out.
  INLINE void take_from(const Unpacker& other, int t) {
    UNROLLED_FOR (int run = 0; run < CHUNK_RUNS; run++) {
      scales[run] = __shfl_sync(ALL_LANES, other.scales[run], t, 4);
      if (MINIMUMS) centres[run] = __shfl_sync(ALL_LANES, other.centres[run], t, 4);
    }
  }

  // Pair `i` of word `t`.
  template <bool = true> INLINE bf16x2 pair(u32 codes, int i, int t) const {
    constexpr bf16x2 MINUS_CENTRE = CENTRE ? (0x8000 | 127 + CODE_BITS - 7 << 7) * 0x00010001u : 0;
    const int run = i * CHUNK_RUNS / PAIRS;
    if constexpr (FORMAT == Fp4) return mul_bf16x2(shrunken_fp4_pair(codes, i), scales[run]);
    bf16x2 centred = unscaled_pair(codes, i, MINUS_CENTRE);
    if constexpr (HIGH_BITS > 0) {
      // The even or the odd nibbles, each with its high bits in the rest of its byte.
      const u32 low = i % 2 ? codes >> 4 : codes, high = i % 2 ? stored.high_of(t) : stored.high_of(t) << 4;
      const u32 bytes = select_bits(0x0f0f0f0f, low, high) >> i / 2 * 8;
      centred = fma_bf16x2(bytes & (2 * CENTRE - 1) * 0x00010001, TWO_TO_127, MINUS_CENTRE);
    }
    return fma_bf16x2(centred, scales[run], centres[run]);
  }
};

#else

// The scale of a chunk's group, as it is stored.
struct ChunkScale {
  u32 bits = 0;

  INLINE ChunkScale() {}
  INLINE ChunkScale(Scale scale, int) : bits(scale) {}
};

// Turns the codes of one group into bf16.
struct Unpacker {
  float scale;
  bf16x2 minus_zero, coarse_scale, fine_scale, grown_scale;

  INLINE explicit Unpacker(ChunkScale stored) {
    scale = __uint_as_float(FORMAT == Fp4 ? stored.bits << 23 : stored.bits & ~ZERO_POINT_BITS) * CODE_UNIT;
    minus_zero = minus(stored.bits & ZERO_POINT_BITS);
    coarse_scale = to_bf16x2(scale, scale);
    // Finite for FP8 weights up to 100,000.
    grown_scale = mul_bf16x2(coarse_scale, FORMAT == Fp4 ? TWO_TO_118 : TWO_TO_120);
    fine_scale = to_bf16x2(scale - low(coarse_scale), scale - low(coarse_scale));
  }

  // Pair `i` of a word: exactly, or with its group's scale and rounded once.
  template <bool SCALED = true> INLINE bf16x2 pair(u32 codes, int i, int) const {
    const bf16x2 pair = unscaled_pair(codes, i, minus_zero);
    if constexpr (GROUP == 0 || !SCALED) return pair;
    else if constexpr (FORMAT == Fp8 && !FINE_SCALES) return mul_bf16x2(shrunken_fp8_pair(codes, i), grown_scale);
    else if constexpr (FORMAT == Fp4) return mul_bf16x2(shrunken_fp4_pair(codes, i), grown_scale);
    else
      return FINE_SCALES ? fma_bf16x2(pair, coarse_scale, mul_bf16x2(pair, fine_scale))
                         : mul_bf16x2(pair, coarse_scale);
  }
};

#endif

// Run `i` of a chunk: eight consecutive columns.
template <bool SCALED = true> INLINE uint4 unpack_run(const Unpacker& unpacker, uint4 chunk, int i) {
  const auto pair = [&](int t) { return unpacker.template pair<SCALED>(word(chunk, t), i, t); };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Of the chunk that holds `column`.
INLINE ChunkScale chunk_scale(const Matrix& w, int row, int column) {
  return GROUP > 0 ? ChunkScale(*w.group_scale(row, column), column / CHUNK_COLUMNS % 4) : ChunkScale();
}
