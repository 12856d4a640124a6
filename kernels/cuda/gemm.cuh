// What the tiled matrix products share: where results go, and how K is split.
#pragma once
#include "unpack.cuh"
#include "routes.cuh"

// Where a product goes. Split `s` of K writes its own [tokens][stride], after those of the splits before it.
struct Product {
  void* values;
  const ExpertTile* tiles;  // if ROUTED: the matrix is then one expert of a stack, and these say which for which tokens
  int stride, tokens, splits;
};

// The columns that one split sums. They depend on nothing but the matrix and the number of splits.
struct ColumnRange {
  int begin, end;

  INLINE ColumnRange(const Matrix& w, int split, int splits) {
    constexpr int UNIT = FORMAT == Bf16 ? 64 : 128;
    begin = w.columns / UNIT * split / splits * UNIT;
    end = w.columns / UNIT * (split + 1) / splits * UNIT;
  }
};
