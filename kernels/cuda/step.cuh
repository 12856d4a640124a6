// A step's tables, as cuda/step.rs lays them out. The host writes them before the step's first kernel.
#pragma once
#include "common.cuh"

constexpr int PAGE_TOKENS = 16;

struct alignas(16) TokenRow {
  int token;     // an id, or ~pick for the result of a pick of the step before
  int position;  // negative in the rows that pad a batch to its graph's size
  int pages;     // where the sequence's page table starts in the tables
  int page;      // the page of this position
};

// The tables begin with a TokenRow for each token.
INLINE TokenRow token_row(const int* tables, int row) { return ((const TokenRow*)tables)[row]; }
