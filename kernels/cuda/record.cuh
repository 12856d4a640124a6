// What a row keeps for each step beside its codes, if its weights came in blocks: `weight = code * scale - minimum`.
//
// Given:  FACTORS, how scales and minimums are stored; RUN, the columns that share them; MINIMUMS, whether there are
//         any; CODE_BITS. Without minimums, a code of under eight bits is stored with half its range added.
// High:   codes of five or six bits keep the low four in the usual layout. Each word of a chunk has the rest in the
//         same nibbles of a word of `high`, which it shares with three others or with one.
#pragma once

enum Factors {
  NoRecords,
  Steps,       // a byte, less 128, times the record's unit
  Halves,      // an f16
  Floats,      // an f32
  Minifloats,  // five bits of exponent and three of mantissa: e4m3 with its subnormals made normal
};

constexpr int HIGH_BITS = CODE_BITS == 5 || CODE_BITS == 6 ? CODE_BITS - 4 : 0;
constexpr int CHUNK_RUNS = ceil_div(CHUNK_COLUMNS, RUN);
constexpr int FACTOR_BYTES = FACTORS == Floats ? 4 : FACTORS == Halves ? 2 : 1;
constexpr int RUN_FACTOR_BYTES = FACTOR_BYTES * (1 + MINIMUMS);
constexpr int FIRST_FACTOR = FACTORS == Steps ? 4 : 0;
constexpr int FIRST_HIGH = FIRST_FACTOR + STEP_COLUMNS / RUN * RUN_FACTOR_BYTES;

// For Steps, the units of scale and minimum as f16; each run's scale and minimum; each chunk's words of high bits.
struct Record {
  u32 words[FIRST_HIGH / 4 + 4 * HIGH_BITS];
};
static_assert(FIRST_HIGH % 4 == 0 && GROUP == STEP_COLUMNS);

// The part of a record that one chunk needs, as it is stored.
struct ChunkScale {
  static constexpr int BYTES = CHUNK_RUNS * RUN_FACTOR_BYTES;
  u32 units, factors[ceil_div(BYTES, 4)], high[larger(HIGH_BITS, 1)];

  INLINE ChunkScale() {}
  INLINE ChunkScale(const Record& record, int chunk) : units(record.words[0]) {
    const u8* first = (const u8*)&record + FIRST_FACTOR + chunk * CHUNK_COLUMNS / RUN * RUN_FACTOR_BYTES;
    UNROLLED_FOR (int i = 0; i < ceil_div(BYTES, 4); i++)
      factors[i] = BYTES == 1 ? *first : BYTES == 2 ? *(const u16*)first : ((const u32*)first)[i];
    UNROLLED_FOR (int i = 0; i < HIGH_BITS; i++) high[i] = record.words[FIRST_HIGH / 4 + chunk * HIGH_BITS + i];
  }

  // A run's scale, or with `which` 1 its minimum, times `gain`.
  INLINE float factor(int run, int which, float gain) const {
    const int at = run * RUN_FACTOR_BYTES + which * FACTOR_BYTES;
    const u32 word = factors[at / 4];
    if (FACTORS == Floats) return __uint_as_float(word) * gain;
    if (FACTORS == Halves) return widen_half(word >> at % 4 * 8) * gain;
    // The byte is set into 2^15, which the same multiply-add takes off again. Its product with an f16 is exact.
    const float unit = widen_half(units >> 16 * which) * gain;
    return fmaf(__uint_as_float(__byte_perm(word, 0x47000000, 0x7404 + at % 4 * 16)), unit, -32896.0f * unit);
  }

  // The high bits of word `t`, at the bottom of each nibble.
  INLINE u32 high_of(int t) const {
    return (HIGH_BITS == 2 && t >= 2 ? high[larger(HIGH_BITS - 1, 0)] : high[0]) >> t * HIGH_BITS % 4;
  }
};
