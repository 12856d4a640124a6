// A step's tables, as cuda/step.rs and cuda/tables.rs lay them out. The host writes them before the step's first
// kernel.
#pragma once
#include "common.cuh"

constexpr int PAGE_TOKENS = 16;

// A token has one of these for each cache group. The tables begin with those of the group that keeps everything.
struct alignas(16) TokenRow {
  int token;     // an id, or ~pick for the result of a pick of the step before
  int position;  // negative in the rows that pad a batch to its graph's size
  int pages;     // where in the tables the sequence's page 0 is, or would be if its window reached back to it
  int page;      // the page of this position
};

struct Pick {
  u32 noise_key[2];
  int row, target;
  float inverse_temperature;  // zero for greedy
  int top_k;                  // zero for all
  float top_p, log_min_p;
  float repetition_penalty, frequency_penalty, presence_penalty;
  int prompt_tokens;
  int bias, bias_count;  // (token, value) pairs in the extras
  int top_logprobs;      // negative for no log-probabilities at all
};
