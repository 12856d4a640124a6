// Brings rows of weights into the layout of matrix.cuh, quantizing them on the way if asked. Runs at load only.
//
// Given:  the matrix's format.
// Work:   a warp per row, a chunk per lane. The codes are those that quantize.rs gives on the host.
#include "unpack.cuh"
#include "source.cuh"

INLINE float whole_row_scale(const Source& source, int row) {
  float largest = 0, zeros = 0;
  for (int column = lane_index(); column < source.width; column += 32) {
    const float value = source.value(row, column);
    largest = fmaxf(largest, fabsf(value)), zeros += value * 0;
  }
  return usable(warp_max(largest) / (FORMAT == Int8 ? 127.0f : 448.0f), warp_sum(zeros));
}

// The scale and zero point of the four-bit group that holds `column`.
INLINE float2 group_range(const Source& source, int row, int column) {
  const int first = column - column % source.int4_group;
  float least = 0, most = 0, zeros = 0;
  for (column = first; column < min(first + source.int4_group, source.width); column++) {
    const float value = source.value(row, column);
    least = fminf(least, value), most = fmaxf(most, value), zeros += value * 0;
  }
  if (FORMAT == Fp4) {
    const u32 rounded_up = __float_as_uint(fmaxf(most, -least) / 6) + 0x7fffff & 0x7f800000;
    return {usable(__uint_as_float(rounded_up), zeros), 0.0f};
  }
  const float scale = usable(low(to_bf16((most - least) / 15)), zeros);
  return {scale, fminf(rintf(-least / scale), 15.0f)};
}

INLINE u32 encode(float value, float scale, float zero) {
  if (FORMAT == Bf16) return to_bf16(value);
  if (FORMAT == Fp8) return to_fp8(value / scale);
  if (FORMAT == Int8) return int(rintf(value / scale)) & 0xff;
  if (FORMAT == Fp4) {
    const float x = fabsf(value / scale);
    return (value < 0) * 8 + (x > 0.25f) + (x > 0.75f) + (x > 1.25f) + (x > 1.75f) + (x > 2.5f) + (x > 3.5f) + (x > 5);
  }
  return u32(fminf(fmaxf(rintf(value / scale) + zero, 0.0f), 15.0f));
}

// Stores what the host sent for the chunk at column `first`, if it begins a group, and the high bits of its codes.
INLINE void copy_record(Scale& to, const u8* codes, int columns, int first) {
#if FACTORS
  constexpr int SENT_BYTES = FIRST_HIGH;
  UNROLLED_FOR (int h = 0; h < HIGH_BITS; h++) {
    u32 high = 0;
    for (int c = 0; c < CHUNK_COLUMNS; c++) {
      const int shift = c % 8 / 2 * HIGH_BITS;
      if (shift / 4 == h) high |= u32(codes[first + c] >> 4) << c % 2 * 16 + c / 8 * 4 + shift % 4;
    }
    to.words[FIRST_HIGH / 4 + first / CHUNK_COLUMNS % 4 * HIGH_BITS + h] = high;
  }
#else
  constexpr int SENT_BYTES = sizeof(Scale);
#endif
  if (first % GROUP_COLUMNS == 0) memcpy(&to, codes + columns + first / GROUP_COLUMNS * SENT_BYTES, SENT_BYTES);
}

// Source row r becomes row `first_row + r`; or with `gate_half` 0 or 1, that row of the gate or of the up matrix.
struct PackArguments {
  Source source;
  Matrix w;
  int first_row, gate_half;
};

KERNEL(256) pack(PackArguments arguments) {
  const auto& [source, w, first_row, gate_half] = arguments;
  const int row = blockIdx.x * 8 + warp_index(), part_row = first_row + row;
  if (row >= source.rows) return;
  const int stored_row = gate_half < 0 ? part_row : part_row / 8 * 16 + gate_half * 8 + part_row % 8;

  const u8* codes = (const u8*)source.values + u64(row) * source.width;
  float2 range = {1.0f, 0.0f};
  if (source.kind < Codes && FORMAT != Bf16 && GROUP == 0) {
    range.x = whole_row_scale(source, row);
    if (lane_index() == 0) w.row_scales[stored_row] = range.x;
  }
  for (int first = lane_index() * CHUNK_COLUMNS; first < source.columns; first += 32 * CHUNK_COLUMNS) {
    if (source.kind == Records) copy_record(*w.group_scale(stored_row, first), codes, source.columns, first);
    if (source.kind < Codes && GROUP > 0 && !FACTORS) {
      const int column = source.first_column + first;
      range = FORMAT >= Int4 ? group_range(source, row, column) : float2{source.block_scale(row, column), 0.0f};
      const u32 bits = __float_as_uint(range.x);
      const u32 stored = FORMAT == Fp4 ? bits >> 23 : (bits & ~ZERO_POINT_BITS) | u32(range.y);
      if (first % GROUP_COLUMNS == 0) memcpy(w.group_scale(stored_row, first), &stored, smaller(sizeof(Scale), 4));
    }
    u32 words[4] = {};
    UNROLLED_FOR (int c = 0; c < CHUNK_COLUMNS; c++) {
      if (first + c >= source.columns) break;
      const int column = source.first_column + first + c;
      const u32 whole = source.kind >= Codes ? codes[column] : encode(source.value(row, column), range.x, range.y);
      const u32 code = FORMAT == Int4 ? whole & 15 : whole;
      words[c % 8 / 2] |= (FORMAT == Fp4 ? place_fp4(code, c / 8) : code << c / 8 * (16 / PAIRS)) << c % 2 * 16;
    }
    *(uint4*)w.chunk(stored_row, first / CHUNK_COLUMNS) = {words[0], words[1], words[2], words[3]};
  }
}
