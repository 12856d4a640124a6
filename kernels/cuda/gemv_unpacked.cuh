// The GEMV's usual arithmetic: weights are unpacked to bf16 in registers and meet x on the tensor cores, as cheaply for
// eight tokens as for one.
#pragma once
#include "unpack.cuh"

constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);
// A scale that covers a whole step can multiply the step's f32 sums instead of every weight.
constexpr bool SCALES_SUMS = GROUP >= STEP_COLUMNS && SCALE_IS_APART;

// One step of x: for each run of a chunk, the fragments of all lanes side by side.
struct InputStep {
  uint4 runs[PAIRS][4 * TOKENS];

  // The swizzle spreads a token's consecutive runs over the banks as they are stored.
  INLINE uint4& at(int run, int token, int t) {
    return runs[run][(4 * token + t) ^ (TOKENS > 1 ? run * 8 / PAIRS : 0)];
  }

  // A thread moves a piece of eight values: here, a run.
  static INLINE uint4 load(const bf16* row, u32 piece) { return ((const uint4*)row)[piece]; }
  INLINE void store(uint4 values, int token, u32 piece, bool wanted) {
    if (wanted) at(piece % PAIRS, token, piece / PAIRS % 4) = values;
  }
};

// A warp's sums for one tile.
struct Sums {
  float sums[TOKEN_TILES][4] = {};
  uint4 inputs[PAIRS][TOKEN_TILES] = {};  // lanes without a token skip their loads, and multiply what is here

  INLINE void add(const uint4* atoms, const ScalePair* of_groups, InputStep& x) {
    const int g = lane_index() / 4, t = lane_index() % 4;
    const uint4 top_chunk = atoms[atom_offset(g, t) / 16], bottom_chunk = atoms[32 + atom_offset(g, t) / 16];
    const ScalePair& scales = of_groups[t * CHUNK_COLUMNS / GROUP_COLUMNS * 8 + g];
    const auto unpacker = [&](const Scale& of_row) {
      return Unpacker(GROUP > 0 ? ChunkScale(of_row, t) : ChunkScale());
    };
    const Unpacker top = unpacker(scales.top), bottom = unpacker(scales.bottom);
    float unscaled[TOKEN_TILES][4] = {};
    UNROLLED_FOR (int i = 0; i < PAIRS; i++) {
      const uint4 top_run = unpack_run<!SCALES_SUMS>(top, top_chunk, i);
      const uint4 bottom_run = unpack_run<!SCALES_SUMS>(bottom, bottom_chunk, i);
      UNROLLED_FOR (int n = 0; n < TOKEN_TILES; n++) {
        if (g < TOKENS) inputs[i][n] = x.at(i, 8 * n + g, t);
        mma_runs(SCALES_SUMS ? unscaled[n] : sums[n], top_run, bottom_run, inputs[i][n]);
      }
    }
    if constexpr (SCALES_SUMS) {
      UNROLLED_FOR (int i = 0; i < 4 * TOKEN_TILES; i++)
        sums[i / 4][i % 4] += unscaled[i / 4][i % 4] * (i % 4 < 2 ? top : bottom).scale;
    }
  }

  INLINE void write(float (&to)[TOKENS][16]) const {
    UNROLLED_FOR (int i = 0; i < 4 * TOKEN_TILES; i++) {
      const int token = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      if (token < TOKENS) to[token][lane_index() / 4 + i / 2 % 2 * 8] = sums[i / 4][i % 4];
    }
  }
};
