// The GEMV's arithmetic for int4 and one token. Unpacking takes an SM about as long as the bus needs for the
// codes, so here they go to the integer tensor cores as they are, and x takes three of their columns.
//
// Inputs: each step of x is rounded to 23 bits below its largest value, and cut into three signed bytes.
// Codes:  a byte is `low + 16 high`, so that  low x + high x'  =  byte (x' / 16) + low (x - x' / 16).
//         x' therefore keeps 19 bits. The zero points are taken off with the step's total of x.
#pragma once
#include "matrix.cuh"

constexpr int DIGITS = 3;
static_assert(FORMAT == Int4 && !FACTORS && GROUP % STEP_COLUMNS == 0 && TOKENS == 1);

// Reduces over this lane's half of the warp. Zero must change nothing.
template <class Reduce> INLINE int across_half(int value, Reduce across_warp) {
  const bool is_upper = lane_index() >= 16;
  const int lower = across_warp(is_upper ? 0 : value), upper = across_warp(is_upper ? value : 0);
  return is_upper ? upper : lower;
}

// The digits of four numbers, each in a word: from -128 to 127 at every place.
INLINE void to_digits(const int (&numbers)[4], u32 (&digits)[DIGITS]) {
  const auto raised = [&](int i) { return numbers[i] + 0x8080; };
  const u32 first = __byte_perm(raised(0), raised(1), 0x5140), second = __byte_perm(raised(2), raised(3), 0x5140);
  digits[0] = __byte_perm(first, second, 0x5410) ^ 0x80808080;
  digits[1] = __byte_perm(first, second, 0x7632) ^ 0x80808080;
  digits[2] = __byte_perm(__byte_perm(raised(0), raised(1), 0x62), __byte_perm(raised(2), raised(3), 0x62), 0x5410);
}

struct InputStep {
  // [pair of chunks][digit][t]: the factors for word t's bytes in both chunks, then for its low nibbles.
  uint4 digits[2][DIGITS][4];
  float4 units;  // what a one in the first digit is worth, and the total; what it is worth in the third, and zero

  // A thread moves a piece of eight values: those that meet one word of codes.
  static INLINE uint4 load(const bf16* row, u32 piece) {
    const bf16x2* first = (const bf16x2*)row + piece / 4 * 16 + piece % 4;
    return {first[0], first[4], first[8], first[12]};
  }

  // The whole warp must call this, with a step to each half.
  INLINE void store(uint4 runs, int, u32 piece, bool wanted) {
    float values[8];
    widen(runs, values);
    int largest = 32 << 23;  // keeps the powers below within range
    UNROLLED_FOR (int i = 0; i < 8; i++) largest = max(largest, __float_as_int(values[i]) & 0x7f800000);
    largest = across_half(largest, [](int v) { return __reduce_max_sync(ALL_LANES, v); });
    const float gain = __uint_as_float((275u << 23) - largest);
    // Zero times infinity, if an input is not finite.
    const float unit = fmaf(0.0f, __int_as_float(largest), __int_as_float(largest - (21 << 23)));

    // Adding 1.5 * 2^23 leaves a rounded number in a float's low bits.
    const auto rounded = [](float x, float by) { return __float_as_int(fmaf(x, by, 12582912.0f)) - 0x4b400000; };
    int numbers[2][4], total = 0;
    UNROLLED_FOR (int byte = 0; byte < 4; byte++) {
      const int at = byte % 2 * 4 + byte / 2, x = rounded(values[at], gain), part = rounded(values[at + 2], gain / 16);
      numbers[0][byte] = part, numbers[1][byte] = x - part, total += x + 16 * part;
    }
    total = across_half(total, [](int v) { return __reduce_add_sync(ALL_LANES, v); });
    if (!wanted) return;
    UNROLLED_FOR (int kind = 0; kind < 2; kind++) {
      u32 words[DIGITS];
      to_digits(numbers[kind], words);
      UNROLLED_FOR (int digit = 0; digit < DIGITS; digit++)
        ((u32*)&digits[piece / 8 % 2][digit][piece % 4])[2 * kind + piece / 4 % 2] = words[digit];
    }
    if (piece % 16 == 0) units = {unit, total * unit, 65536 * unit, 0.0f};
  }
};

// A warp's sums for one tile. Each digit has a column, so a row's sum is spread over the first two lanes of a quad.
struct Sums {
  float sums[2] = {};
  uint4 inputs[2] = {};                             // lanes without a digit keep their zeros
  int codes_at[2], scales_at, digits_at, units_at;  // in bytes

  INLINE Sums() {
    const int lane = lane_index(), g = lane / 4, t = lane % 4;
    UNROLLED_FOR (int pair = 0; pair < 2; pair++)
      codes_at[pair] = kept(lane / 8 % 2 * ATOM_BYTES + atom_offset(lane % 8, 2 * pair + lane / 16));
    scales_at = kept(g * sizeof(ScalePair));
    digits_at = kept(g < DIGITS ? 16 * lane : -1);
    units_at = kept(t % 2 * sizeof(float2));
  }

  INLINE void add(const uint4* atoms, const ScalePair* of_groups, InputStep& x) {
    constexpr u32 LOW = 0x0f0f0f0f;
    const ScalePair scales = *at_byte(of_groups, scales_at);
    const auto [unit, total] = *at_byte((const float2*)&x.units, units_at);
    int products[4] = {};
    UNROLLED_FOR (int pair = 0; pair < 2; pair++) {
      const uint4 codes = load_matrices(at_byte(atoms, codes_at[pair]));
      if (digits_at >= 0) inputs[pair] = *at_byte(x.digits[pair][0], digits_at);
      mma_bytes(products, codes, inputs[pair].x, inputs[pair].y);
      mma_bytes(products, {codes.x & LOW, codes.y & LOW, codes.z & LOW, codes.w & LOW}, inputs[pair].z, inputs[pair].w);
    }
    UNROLLED_FOR (int half = 0; half < 2; half++) {
      const u32 scale = half ? scales.bottom : scales.top;
      const float sum =
          (products[2 * half] + 256 * products[2 * half + 1]) * unit - int(scale & ZERO_POINT_BITS) * total;
      sums[half] = fmaf(sum, __uint_as_float(scale & ~ZERO_POINT_BITS), sums[half]);
    }
  }

  INLINE void write(float (&to)[TOKENS][16]) const {
    const int g = lane_index() / 4, t = lane_index() % 4;
    const float top = warp_sum<1, 2>(sums[0]), bottom = warp_sum<1, 2>(sums[1]);
    if (t < 2) to[0][g + 8 * t] = t ? bottom : top;
  }
};
