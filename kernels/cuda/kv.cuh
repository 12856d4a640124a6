// The paged KV cache, and the way into it: QK-norm, RoPE and the store.
//
// Given:  QUERY_HEADS, KV_HEADS, HEAD_SIZE, FP8_KV; INVERSE_ROOT, 1e8 / sqrt(HEAD_SIZE); ROTATED, the channels of a
//         head that RoPE turns; PROJECTED, what follows the queries in a token's row; GATED, whether each query
//         head is followed by the gate of its result; SINKS; PARTS, the splits of a product whose sum is that row.
// Layout: a layer is [page][KV head][keys, values][two groups of 8 tokens][atoms along the head]. A page's keys
//         for one head are one piece that a bulk copy can hand to wgmma as it is. A head is padded with zeros to
//         whole atoms.
#pragma once
#include "step.cuh"

enum Projected { KeysAndValues, KeysAsValues, QueriesOnly };

constexpr int GROUP_HEADS = QUERY_HEADS / KV_HEADS;
constexpr int RUN_BYTES = FP8_KV ? 8 : 16;  // of eight values
constexpr int ROW_ATOMS = ceil_div(HEAD_SIZE / 8 * RUN_BYTES, 64);
constexpr int CACHED_SIZE = ROW_ATOMS * 64 / RUN_BYTES * 8;
constexpr int PAGE_BYTES = 2 * ROW_ATOMS * ATOM_BYTES;  // of one head's keys, or values
// Scores are kept in units in which the softmax is a power of two.
constexpr float SCORE_SCALE = 1.44269504f * float(INVERSE_ROOT / 1e8);
// Stands for the largest of no scores. Finite, so that subtracting it from a masked score gives no NaN.
constexpr float NO_SCORE = -1e30f;
static_assert(HEAD_SIZE % 32 == 0 && ROTATED % 16 == 0 && QUERY_HEADS % KV_HEADS == 0);

struct Layer {
  const int* tables;
  const TokenRow* rows;  // of this layer's cache group
  u8* cache;
  bf16* qkv;
  bf16* out;
  const float* frequencies;
  const float* query_norm;  // or null
  const float* key_norm;
  const float* sinks;  // for each query head, a logit with no value
  int qkv_stride, part_stride, out_stride;
  int window, norms_values;
  float rope_magnitude, norm_epsilon;
  float query_gain, query_growth;  // a query is scaled by gain (1 + growth ln(1 + position div growth_tokens))
  int growth_tokens;

  INLINE u8* keys(int page, int kv_head) const { return cache + (u64(page) * KV_HEADS + kv_head) * 2 * PAGE_BYTES; }
  INLINE bf16* head(int row, int head) const {
    return qkv + u64(row) * qkv_stride + (head + (GATED ? min(head, QUERY_HEADS) : 0)) * HEAD_SIZE;
  }
  // The total of a head's weights, which are relative to `largest`, with its sink's.
  INLINE float with_sink(float total, float largest, int head) const {
    return SINKS ? total + fast_exp2(fmaf(sinks[head], 1.44269504f, -largest)) : total;
  }
  INLINE int first_visible(int position) const { return max(position + 1 - window, 0); }

  // Eight values of a head.
  INLINE void load_run(const bf16* from, float (&values)[8]) const {
    widen(*(const uint4*)from, values);
    UNROLLED_FOR (int part = 1; part < PARTS; part++) {
      float more[8];
      widen(*(const uint4*)(from + part * part_stride), more);
      UNROLLED_FOR (int i = 0; i < 8; i++) values[i] += more[i];
    }
  }

  // What two neighbouring gates let through.
  INLINE float2 opening(const bf16* gates) const {
    if (!GATED) return {1.0f, 1.0f};
    float2 sums = {};
    UNROLLED_FOR (int part = 0; part < PARTS; part++) {
      const bf16x2 pair = *(const bf16x2*)(gates + part * part_stride);
      sums.x += low(pair), sums.y += high(pair);
    }
    return {sigmoid(sums.x), sigmoid(sums.y)};
  }
};

// Where chunk `chunk` of row `row` lies, among rows that are ATOMS atoms wide.
template <int ATOMS> INLINE int chunk_offset(int row, int chunk) {
  return (row / 8 * ATOMS + chunk / 4) * ATOM_BYTES + atom_offset(row % 8, chunk % 4);
}

// Run `i` of a cached chunk, in bf16.
INLINE uint4 cached_run(uint4 chunk, int i) {
  if (!FP8_KV) return chunk;
  const u32 first = word(chunk, 2 * i), second = word(chunk, 2 * i + 1);
  return {widen_fp8_pair(first, 0), widen_fp8_pair(first, 1), widen_fp8_pair(second, 0), widen_fp8_pair(second, 1)};
}

constexpr int HEAD_LANES = HEAD_SIZE == 96 ? 8 : HEAD_SIZE / 16;  // a power of two

// A thread's part in preparing heads of one token: two runs of eight values, which RoPE pairs if it turns them. Heads
// are numbered through queries, keys and values. Whole warps must take part.
struct HeadSlice {
  int head, run;
  float cosines[8], sines[8];
  float query_gain;
  float values[2][8];

  // Reads only constants, so it can come before the wait.
  INLINE HeadSlice(const Layer& layer, int position) : run(threadIdx.x % HEAD_LANES) {
    UNROLLED_FOR (int i = 0; i < 8; i++) {
      // The angle is rounded to f32, as in training; 2 pi in two parts then reduces it without loss.
      const float angle = __fmul_rn(position, turns() ? layer.frequencies[8 * run + i] : 0.0f);
      const float laps = rintf(angle * 0.15915494f);
      __sincosf(fmaf(laps, 1.7484555e-7f, fmaf(laps, -6.2831855f, angle)), &sines[i], &cosines[i]);
    }
    query_gain = layer.query_gain;
    if (layer.query_growth != 0) query_gain *= fmaf(layer.query_growth, __logf(1 + position / layer.growth_tokens), 1);
  }

  INLINE bool turns() const { return 16 * HEAD_LANES == ROTATED || 16 * run < ROTATED; }
  INLINE bool within(int size) const { return 16 * HEAD_LANES == size || 16 * run < size; }
  INLINE bool is_query() const { return head < QUERY_HEADS; }
  INLINE bool is_value() const { return head >= QUERY_HEADS + KV_HEADS; }
  INLINE int column(int half) const { return turns() ? half * (ROTATED / 2) + 8 * run : 16 * run + 8 * half; }

  INLINE void load_and_rotate(const Layer& layer, int row, int wanted_head) {
    head = wanted_head;
    const bf16* from = layer.head(row, PROJECTED == KeysAsValues && is_value() ? head - KV_HEADS : head);
    UNROLLED_FOR (int half = 0; half < 2; half++) {
      if (within(HEAD_SIZE)) layer.load_run(from + column(half), values[half]);
      else widen(uint4{}, values[half]);
    }
    if (layer.query_norm) {
      float squares = 0;
      UNROLLED_FOR (int i = 0; i < 16; i++) squares = fmaf(values[i / 8][i % 8], values[i / 8][i % 8], squares);
      const float scale = rsqrtf(warp_sum<1, HEAD_LANES>(squares) / HEAD_SIZE + layer.norm_epsilon);
      const float* weights = is_query() ? layer.query_norm : layer.key_norm;
      const float value_scale = layer.norms_values ? scale : 1.0f;
      UNROLLED_FOR (int i = 0; i < 16; i++)
        values[i / 8][i % 8] *= is_value() ? value_scale : scale * weights[column(i / 8) + i % 8];
    }
    const float gain = (turns() ? layer.rope_magnitude : 1.0f) * (is_query() ? query_gain : 1.0f);
    UNROLLED_FOR (int i = 0; i < 8; i++) {
      const float a = values[0][i], b = values[1][i];
      // Masked positions are multiplied by zero, not skipped, and a page keeps what its last owner left: so a
      // cached value must be finite. A NaN in the input still shows, through the query.
      values[0][i] = is_value() ? finite(a) : fmaf(a, cosines[i], -b * sines[i]) * gain;
      values[1][i] = is_value() ? finite(b) : fmaf(b, cosines[i], a * sines[i]) * gain;
    }
  }

  static INLINE float finite(float value) { return fminf(fmaxf(value, -1e38f), 1e38f); }

  // Writes `size` values: the head, and perhaps its padding.
  INLINE void store_query(bf16* to, int size) const {
    if (!within(size)) return;
    UNROLLED_FOR (int half = 0; half < 2; half++) *(uint4*)(to + column(half)) = to_bf16x8(values[half]);
  }

  INLINE void store_in_cache(const Layer& layer, const TokenRow& token) const {
    u8* page = layer.keys(token.page, (head - QUERY_HEADS) % KV_HEADS) + (is_value() ? PAGE_BYTES : 0);
    store_chunks([&](int chunk) { return page + chunk_offset<ROW_ATOMS>(token.position % PAGE_TOKENS, chunk); });
  }

  // Writes the head as the cache holds it, each chunk where `place_of` says.
  template <class Place> INLINE void store_chunks(Place place_of) const {
    if (!within(HEAD_SIZE)) return;
    UNROLLED_FOR (int half = 0; half < 2; half++) {
      const int byte = column(half) / 8 * RUN_BYTES;
      u8* to = (u8*)place_of(byte / 16) + byte % 16;
      const float* v = values[half];
      if (FP8_KV) *(uint2*)to = {to_fp8_pairs(v[0], v[1], v[2], v[3]), to_fp8_pairs(v[4], v[5], v[6], v[7])};
      else *(uint4*)to = to_bf16x8(v);
    }
  }
};
