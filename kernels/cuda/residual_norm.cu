// stream = (stream + update) * scale, then out = RMSNorm(stream), in one pass.
//
// Given:  WIDTH and its padded STRIDE; THREADS; MODE; BF16_UPDATE; PARTS; SLOTS; NORMS_UPDATE, whether the update
//         first passes a norm of its own; NORMS_OUT, without which `out` is the stream as it is; TO_FP8, whether `out`
//         is also written as inputs_to_fp8 would, with one scale.
// Work:   a block per token keeps the row in registers. The update is the sum, in order, of PARTS matrices: the
//         splits of a product, or the shares of the ranks. With SLOTS it is that of the token's rows among those of
//         its experts, by their weights.
// Bytes:  10 per value, and 2 or 4 more for each part.
#include "routes.cuh"

enum Mode {
  Add,
  Start,   // the stream begins as the update
  Select,  // no update: token i of the output is token rows[i] of the stream
  Keep,    // token i of the stream begins as token rows[i] of the update
};

struct Norm {
  const float4* weights;
  float epsilon;
};

struct ResidualArguments {
  float4* stream;
  const void* update;
  const int* rows;
  const Choice* choices;
  uint2* out;  // or null
  u32* codes;
  float* token_scales;
  Norm update_norm, out_norm;
  float scale;
};

constexpr int QUADS = STRIDE / 4;
constexpr int ROUNDS = ceil_div(QUADS, THREADS);

using Quads = float4[ROUNDS];

INLINE int wanted_quad(int round) { return round * THREADS + threadIdx.x; }
INLINE int quad(int round) { return min(wanted_quad(round), QUADS - 1); }
INLINE bool mine(int round) { return QUADS % THREADS == 0 || wanted_quad(round) < QUADS; }

INLINE void normalize(Quads& values, const Quads& weights, float epsilon) {
  float squares = 0;
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (!mine(r)) continue;
    const float4 square = values[r] * values[r];
    squares += (square.x + square.y) + (square.z + square.w);
  }
  const float scale = rsqrtf(block_sum(squares) / WIDTH + epsilon);
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) values[r] = values[r] * scale * weights[r];
}

// The quads of 16 columns are shuffled as a chunk of FP8 weights is: each trades a pair with the one two further.
INLINE void write_fp8(const Quads& values, u32* codes, float* scale_out) {
  float largest = 0;
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    const float4 v = values[r];
    if (mine(r)) largest = fmaxf(largest, fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
  }
  const float scale = fp8_scale(block_max(largest)), inverse = 1 / scale;
  if (threadIdx.x == 0) *scale_out = scale;
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    const float4 v = values[r] * inverse;
    const u32 own = to_fp8_pairs(v.x, v.y, v.z, v.w), other = __shfl_xor_sync(ALL_LANES, own, 2);
    const int place = threadIdx.x % 4;
    if (mine(r))
      codes[quad(r) - place + place % 2 * 2 + place / 2] = __byte_perm(own, other, place < 2 ? 0x6240 : 0x3715);
  }
}

struct Update {
  const void* values;
  int token;
  Choice choices[larger(SLOTS, 1)];

  // The routes were whole before gather_rows let the next kernel start, so this can come before the wait.
  INLINE explicit Update(const ResidualArguments& arguments)
      : values(arguments.update), token(MODE == Keep ? arguments.rows[blockIdx.x] : blockIdx.x) {
    UNROLLED_FOR (int slot = 0; slot < SLOTS; slot++) choices[slot] = arguments.choices[blockIdx.x * SLOTS + slot];
  }

  INLINE float4 load(int row, int round) const {
    const u64 at = u64(row) * QUADS + quad(round);
    return BF16_UPDATE ? widen(((const uint2*)values)[at]) : ((const float4*)values)[at];
  }

  INLINE void add_to(Quads& sums) const {
    if constexpr (SLOTS > 0) {
      if (choices[0].expert < 0) return;
      UNROLLED_FOR (int i = 0; i < SLOTS * ROUNDS; i++) {
        const Choice& choice = choices[i / ROUNDS];
        sums[i % ROUNDS] = sums[i % ROUNDS] + load(choice.row, i % ROUNDS) * choice.weight;
      }
    } else {
      UNROLLED_FOR (int i = 0; i < PARTS * ROUNDS; i++)
        sums[i % ROUNDS] = sums[i % ROUNDS] + load(i / ROUNDS * gridDim.x + token, i % ROUNDS);
    }
  }
};

// Left alone, the compiler saves registers by waiting for each few loads in turn.
KERNEL(THREADS, PARTS > 1 ? 1 : 0) residual_norm(ResidualArguments arguments) {
  auto [stream, _, rows, choices, out, codes, token_scales, update_norm, out_norm, scale] = arguments;
  let_next_kernel_start();
  const Update update(arguments);
  Quads update_weights, out_weights, values = {};
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (NORMS_UPDATE) update_weights[r] = update_norm.weights[quad(r)];
    if (NORMS_OUT) out_weights[r] = out_norm.weights[quad(r)];
  }
  stream += u64(MODE == Select ? rows[blockIdx.x] : blockIdx.x) * QUADS;
  wait_for_previous_kernel();

  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (MODE != Start && MODE != Keep && mine(r)) values[r] = stream[quad(r)];
  }
  if constexpr (NORMS_UPDATE) {
    Quads added = {};
    update.add_to(added);
    normalize(added, update_weights, update_norm.epsilon);
    UNROLLED_FOR (int r = 0; r < ROUNDS; r++) values[r] = values[r] + added[r];
  } else if constexpr (MODE != Select) {
    update.add_to(values);
  }
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (MODE != Select && mine(r)) stream[quad(r)] = values[r] = values[r] * scale;
  }

  if constexpr (NORMS_OUT) normalize(values, out_weights, out_norm.epsilon);
  UNROLLED_FOR (int r = 0; r < ROUNDS; r++) {
    if (mine(r) && (NORMS_OUT || out)) out[u64(blockIdx.x) * QUADS + quad(r)] = to_bf16x4(values[r]);
  }
  if constexpr (TO_FP8) write_fp8(values, codes + u64(blockIdx.x) * QUADS, token_scales + blockIdx.x);
}
