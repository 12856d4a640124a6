// y = W x for one token or a few, at the speed of W's bytes, with the norm before it and what follows it fused.
//
// Given:  the matrix's format; COLUMNS; OUTPUT and ACTIVATION; TOKENS, a power of two up to 16; TILES, SPLIT, DEPTH,
//         WINDOW_STEPS; IN_DIGITS, which arithmetic; ROUTED, whether W is one expert of a stack, for the tokens of
//         visit blockIdx.y. Otherwise blockIdx.y counts groups of TOKENS, of which only a product to f32 has several.
// Work:   a block takes TILES tiles of 16 rows, and SPLIT warps share each tile's steps in turn. Each warp streams its
//         weights through a ring of DEPTH kilobytes, first filled while the previous kernel is still finishing. (A
//         ring of registers is slower: its loads share one scoreboard, so a wait for the oldest waits for all.)
// Inputs: x passes through shared memory in windows of WINDOW_STEPS steps; for one token it usually fits whole.
// Norm:   a kernel that updates the stream also writes x * norm weights and each tile's sum of squares. The next
//         one finishes the RMSNorm by scaling its results, so the norm has no launch of its own.
// Bytes:  W once. A 4096 x 4096 matrix in bf16 is 33.6 MB: 11 us at 3 TB/s.
// Order:  no atomics and no traffic between blocks, so every run gives the same bits.
#include "routes.cuh"
#include "input.cuh"
#if IN_DIGITS
#include "gemv_digits.cuh"
#else
#include "gemv_unpacked.cuh"
#endif

constexpr int WARPS = TILES * SPLIT, THREADS = 32 * WARPS;
constexpr int STEPS = COLUMNS / STEP_COLUMNS;
constexpr int WINDOWS = ceil_div(STEPS, WINDOW_STEPS);
constexpr int STEP_GROUPS = GROUP > 0 ? ceil_div(STEP_COLUMNS, GROUP_COLUMNS) : 0;
constexpr int SCALE_PIECES = sizeof(Scale);  // of 16 bytes, for one group of a tile
static_assert(COLUMNS % STEP_COLUMNS == 0 && WINDOW_STEPS % SPLIT == 0);

struct Destination {
  void* values;  // for ToStream, the f32 stream
  bf16* weighted;
  float* squares;
  const float* norm_weights;
  int stride;
};

struct GemvArguments {
  Matrix w;
  Input x;
  Destination y;
  const Visit* visits;
};

// Where the block's tokens are in x and y. An expert's first product reads tokens, and its second what the first wrote.
struct Rows {
  const Visit* visit;

  INLINE int of_input(int token) const { return ROUTED && OUTPUT == ToGated ? visit->tokens[token] : of_output(token); }
  INLINE int of_output(int token) const {
    return ROUTED ? visit->rows[token] : token + (OUTPUT == ToF32 ? blockIdx.y * TOKENS : 0);
  }
  INLINE float weight(int token) const { return ROUTED && OUTPUT == ToF32 ? visit->weights[token] : 1.0f; }
};

// One step of one tile: two atoms, then the scales of each group.
using Slot = uint4[64 + SCALE_PIECES * STEP_GROUPS];

struct Shared {
  Slot rings[WARPS][DEPTH];
  InputStep windows[smaller(WINDOWS, 2)][WINDOW_STEPS];
  float sums[TILES][SPLIT][TOKENS][16];
  float token_scales[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A warp's steps, `part`, `part + SPLIT` and so on, on their way through its ring.
struct WeightStream {
  Slot* ring;
  const u8* codes;
  const uint4* scales;
  int next_step, lane;

  INLINE WeightStream(Slot* ring, const Matrix& w, int first_row, int part)
      : ring(ring), next_step(part), lane(kept(lane_index())) {
    codes = w.chunk(first_row, 4 * part) + 16 * lane;
    // Only a record has more pieces than a warp has lanes, and it is a step's one group.
    const int group = FACTORS ? 0 : lane / SCALE_PIECES;
    scales = (const uint4*)w.group_scale(first_row, group * GROUP) + (lane - group * SCALE_PIECES);
    asm volatile("" : "+l"(scales));
  }

  // Past the last step it still ends a group, so that counting groups stays right.
  INLINE void fetch(int slot) {
    uint4* to = ring[slot] + lane;
    const bool more = next_step < STEPS;
    copy_16_async_if(more, to, codes);
    copy_16_async_if(more, to + 32, codes + ATOM_BYTES);
    const u32 group =
        STEP_COLUMNS % GROUP_COLUMNS ? u32(next_step) * STEP_COLUMNS / GROUP_COLUMNS : next_step * STEP_GROUPS;
    const uint4* from = scales + u64(group) * (PANEL_ROWS / 16 * SCALE_PIECES);
    UNROLLED_FOR (int done = 0; done < SCALE_PIECES * STEP_GROUPS; done += 32)
      copy_16_async_if(more && done + lane < SCALE_PIECES * STEP_GROUPS, to + 64 + done, from + done);
    end_async_group();
    codes += SPLIT * PANEL_STEP_BYTES, next_step += SPLIT;
  }
};

// A thread's share of a window of x. It waits in registers, since an asynchronous copy would queue behind weights.
struct Window {
  static constexpr int PIECES = smaller(WINDOW_STEPS, STEPS) * STEP_COLUMNS / 8;
  static constexpr int ROUNDS = ceil_div(TOKENS * PIECES, THREADS);
  uint4 held[ROUNDS];

  INLINE void load(const Input& x, Rows rows, u32 window) {
    UNROLLED_FOR (int round = 0; round < ROUNDS; round++) {
      const u32 index = threadIdx.x + round * THREADS, token = min(index / PIECES, x.tokens - 1);
      const u32 piece = min(window * PIECES + index % PIECES, COLUMNS / 8 - 1);
      if (!ROUTED || token == index / PIECES)
        held[round] = InputStep::load(x.values + rows.of_input(token) * x.stride, piece);
    }
  }
  INLINE void store(InputStep* steps, int tokens) const {
    UNROLLED_FOR (int round = 0; round < ROUNDS; round++) {
      const u32 index = threadIdx.x + round * THREADS, piece = index % PIECES;
      const bool wanted = (round + 1) * THREADS <= tokens * PIECES || index < tokens * PIECES;
      if (IN_DIGITS && (round + 1) * THREADS > tokens * PIECES && !__any_sync(ALL_LANES, wanted)) break;
      steps[piece / (4 * PAIRS)].store(held[round], index / PIECES, piece, wanted);
    }
  }
};

INLINE void finish_norm(Shared& shared, const Input& x, Rows rows) {
  constexpr int PARTS = ceil_div(COLUMNS, 128) * 8;  // at least x.parts
  const bool pending = OUTPUT != ToStream && x.squares;
#pragma unroll 1
  for (int token = WARPS - 1 - warp_index(); token < x.tokens; token += WARPS) {
    float4 four = {};
    UNROLLED_FOR (int first = 0; first < PARTS; first += 128) {
      const int part = first + 4 * lane_index();
      if (pending && part < x.parts) four = four + *(const float4*)(x.squares + rows.of_input(token) * x.parts + part);
    }
    const float total = warp_sum((four.x + four.y) + (four.z + four.w));
    if (lane_index() == 0) shared.token_scales[token] = pending ? rsqrtf(total * x.inverse_width + x.epsilon) : 1.0f;
  }
}

// A thread's part in writing the results: one row, for every (2 SPLIT)th token. Half a warp holds a tile's 16 rows.
// What it needs is fetched early, so that the tail of the kernel waits for nothing.
struct Writer {
  int row, first_token, tokens;
  float scale, bias, norm_weight, residual;

  INLINE Writer(const Matrix& w, const Destination& y, int expert_row, int first_row, int part, int tokens)
      : row(first_row + lane_index() % 16), first_token(2 * part + lane_index() / 16), tokens(tokens) {
    scale = w.row_scale(expert_row + row), bias = w.row_bias(expert_row + row);
    norm_weight = OUTPUT == ToStream ? y.norm_weights[row] : 0.0f;
  }

  INLINE void fetch_residual(const Destination& y, int token) {
    residual = OUTPUT == ToStream && token < tokens ? ((const float*)y.values)[token * y.stride + row] : 0.0f;
  }

  INLINE void write(const Shared& shared, const Destination& y, Rows rows, int tile) {
    UNROLLED_FOR (int round = 0; round < ceil_div(TOKENS, 2 * SPLIT); round++) {
      const int token = first_token + round * 2 * SPLIT, held = min(token, max(tokens - 1, 0));
      if (round > 0) fetch_residual(y, token);
      float sum = 0;
      UNROLLED_FOR (int part = 0; part < SPLIT; part++) sum += shared.sums[tile][part][held][row % 16];
      const float value = sum * scale * shared.token_scales[held] + bias + residual;
      store(y, token, rows.of_output(ROUTED ? held : token), value * rows.weight(held));
    }
  }

  INLINE void store(const Destination& y, int token, int y_row, float value) const {
    const int at = y_row * y.stride + row;
    const float up = OUTPUT == ToGated ? __shfl_xor_sync(ALL_LANES, value, 8) : 0.0f;
    const float squares = OUTPUT == ToStream ? warp_sum<1, 16>(value * value) : 0.0f;
    if (token >= tokens) return;
    if (OUTPUT == ToBf16) ((bf16*)y.values)[at] = to_bf16(value);
    if (OUTPUT == ToGated && row % 16 < 8) ((bf16*)y.values)[at - row / 16 * 8] = to_bf16(gated<ACTIVATION>(value, up));
    if (OUTPUT == ToF32 || OUTPUT == ToStream) ((float*)y.values)[at] = value;
    if (OUTPUT == ToStream) y.weighted[at] = to_bf16(value * norm_weight);
    if (OUTPUT == ToStream && row % 16 == 0) y.squares[at / 16] = squares;
  }
};

// For one token, half the registers are left for attention to start beside this kernel.
KERNEL(ROUTED ? THREADS : larger(THREADS, 512), ROUTED ? 3 : TOKENS == 1 && THREADS <= 512 ? 2 : 1)
gemv(GemvArguments arguments) {
  auto& [w, x, y, visits] = arguments;
  const Rows rows = {visits + blockIdx.y};
  int expert_row = 0;
  if (ROUTED) {
    // The visits are the previous kernel's if this is the first product. That lets the second start only after its
    // wait.
    if (OUTPUT == ToGated || blockIdx.x + blockIdx.y == 0 && rows.visit->count == 0) wait_for_previous_kernel();
    x.tokens = rows.visit->count, expert_row = rows.visit->expert * w.rows;
    if (x.tokens == 0) return;
  } else if (OUTPUT == ToF32) {
    x.tokens = min(x.tokens - rows.of_output(0), TOKENS);
  }
  extern __shared__ uint4 dynamic_shared[];
  Shared& shared = *(Shared*)dynamic_shared;
  const int warp = warp_index(), tile = warp % TILES, part = warp / TILES;
  // A tile past the matrix's end repeats the last one, and writes no token.
  const int wanted_row = (blockIdx.x * TILES + tile) * 16, first_row = min(wanted_row, w.rows - 16);
  w.columns = COLUMNS;
  WeightStream weights(shared.rings[warp], w, expert_row + first_row, part);
  UNROLLED_FOR (int slot = 0; slot < DEPTH; slot++) weights.fetch(slot);
  Writer writer(w, y, expert_row, first_row, part, wanted_row < w.rows ? x.tokens : 0);
  Sums sums;

  wait_for_previous_kernel();
  let_next_kernel_start();
  Window incoming;
  incoming.load(x, rows, 0);
  writer.fetch_residual(y, writer.first_token);
  finish_norm(shared, x, rows);

#pragma unroll 1
  for (int window = 0, slot = 0; window < WINDOWS; window++) {
    InputStep* steps = shared.windows[window % 2];
    incoming.store(steps, ROUTED ? x.tokens : TOKENS);
    __syncthreads();  // this window is whole, and every warp has left the one that is overwritten next
    if (window + 1 < WINDOWS) incoming.load(x, rows, window + 1);
#pragma unroll 1
    for (int step = part; step < min(WINDOW_STEPS, STEPS - window * WINDOW_STEPS); step += SPLIT) {
      wait_for_async_groups<DEPTH - 1>();
      __syncwarp();  // a lane reads what others fetched
      sums.add(weights.ring[slot], (const ScalePair*)(weights.ring[slot] + 64), steps[step]);
      __syncwarp();
      weights.fetch(slot);
      slot = slot + 1 == DEPTH ? 0 : slot + 1;
    }
  }

  sums.write(shared.sums[tile][part]);
  __syncthreads();
  writer.write(shared, y, rows, tile);
}
