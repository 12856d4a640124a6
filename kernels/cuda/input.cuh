// A product's inputs, whose norm the kernel before may have left unfinished.
#pragma once
#include "common.cuh"

struct Input {
  const bf16* values;
  int stride, tokens;
  const float* squares;  // [token][parts]: the sums that finish the norm; null if the values are final
  int parts;
  float inverse_width, epsilon;
};
