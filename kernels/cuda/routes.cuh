// Where a step's tokens go among the experts. Each token has slots: its chosen experts, best first, then any shared
// one.
#pragma once
#include "common.cuh"

// ---- A few tokens. The products' rows are [slot][token].

// Tokens that go to one expert together. The visits that are spare come last, and have none.
struct alignas(16) Visit {
  int expert, count;
  u8 tokens[8];
  u16 rows[8];
  float weights[8];
};

// ---- Many tokens. The products' rows are sorted by expert.

// [token][slot]. The tokens that pad a batch have a negative expert and row.
struct Choice {
  int expert, row;
  float weight;
};

// Rows of one expert that a tile takes.
struct alignas(16) ExpertTile {
  int expert, first_row, end_row;
  int tiles;  // in the whole list; the first entry is always there
};

struct RouteArguments {
  const int* token_rows;
  const float* logits;
  const float* scales;  // of each expert's weight, or null
  Visit* visits;
  Choice* choices;
  ExpertTile* tiles;
  u32* experts_read;  // counts up
  int logit_stride, tokens, most_visits;
};
