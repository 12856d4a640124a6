// stream = (stream + update) * scale, then out = RMSNorm(stream), in one pass.
//
// Given:  WIDTH and its padded STRIDE; THREADS; CLUSTER; MODE; BF16_UPDATE; NORMS_UPDATE, whether the update first
//         passes a norm of its own; NORMS_OUT, without which `out` is the stream as it is.
// Work:   a cluster of blocks per token keeps the row in registers. The update is the sum, in order, of `parts`
//         matrices: the splits of a product, or the shares of the ranks.
// Bytes:  10 per value, and 2 or 4 more for each part.
#include "cluster.cuh"

enum Mode {
  Add,
  Start,   // the stream begins as the update
  Select,  // no update: token i of the output is token rows[i] of the stream
};

struct Norm {
  const float4* weights;
  float epsilon;
};

struct ResidualArguments {
  float4* stream;
  const void* update;
  const int* rows;
  uint2* out;
  Norm update_norm, out_norm;
  int parts;
  float scale;
};

constexpr int QUADS = STRIDE / 4;
constexpr int ROUNDS = ceil_div(QUADS, THREADS* CLUSTER);

using Quads = float4[ROUNDS];

INLINE int token() { return blockIdx.x / CLUSTER; }
INLINE int wanted_quad(int round) { return (round * CLUSTER + blockIdx.x % CLUSTER) * THREADS + threadIdx.x; }
INLINE int quad(int round) { return min(wanted_quad(round), QUADS - 1); }
INLINE bool mine(int round) { return QUADS % (THREADS * CLUSTER) == 0 || wanted_quad(round) < QUADS; }

INLINE void normalize(Quads& values, const Quads& weights, float epsilon) {
  float squares = 0;
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (!mine(r)) continue;
    const float4 square = values[r] * values[r];
    squares += (square.x + square.y) + (square.z + square.w);
  }
  const float scale = rsqrtf((CLUSTER > 1 ? cluster_sum(squares) : block_sum(squares)) / WIDTH + epsilon);
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) values[r] = values[r] * scale * weights[r];
}

INLINE void add_parts(Quads& values, const void* update, int parts) {
#pragma unroll 4
  for (int part = 0; part < (BF16_UPDATE ? 1 : parts); part++) {
    UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
      const u64 at = u64(part * (gridDim.x / CLUSTER) + token()) * QUADS + quad(r);
      values[r] = values[r] + (BF16_UPDATE ? widen(((const uint2*)update)[at]) : ((const float4*)update)[at]);
    }
  }
}

KERNEL(THREADS) residual_norm(ResidualArguments arguments) {
  auto [stream, update, rows, out, update_norm, out_norm, parts, scale] = arguments;
  let_next_kernel_start();
  Quads update_weights, out_weights, values = {};
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (NORMS_UPDATE) update_weights[r] = update_norm.weights[quad(r)];
    if (NORMS_OUT) out_weights[r] = out_norm.weights[quad(r)];
  }
  stream += u64(MODE == Select ? rows[token()] : token()) * QUADS;
  wait_for_previous_kernel();

  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (MODE != Start && mine(r)) values[r] = stream[quad(r)];
  }
  if constexpr (NORMS_UPDATE) {
    Quads added = {};
    add_parts(added, update, parts);
    normalize(added, update_weights, update_norm.epsilon);
    UNROLLED_FOR (int r = 0; r < ROUNDS; r++) values[r] = values[r] + added[r];
  } else if constexpr (MODE != Select) {
    add_parts(values, update, parts);
  }
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (MODE != Select && mine(r)) stream[quad(r)] = values[r] = values[r] * scale;
  }

  if constexpr (NORMS_OUT) normalize(values, out_weights, out_norm.epsilon);
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (mine(r)) out[u64(token()) * QUADS + quad(r)] = to_bf16x4(values[r]);
  }
}
