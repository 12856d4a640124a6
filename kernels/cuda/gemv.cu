// y = W x for one token or a few, at the speed of W's bytes, with the norm before it and what follows it fused.
//
// Given:  the matrix's format; COLUMNS; OUTPUT; TOKENS, a power of two up to 16; TILES, SPLIT, DEPTH, WINDOW_STEPS.
// Work:   a block takes TILES tiles of 16 rows, and SPLIT warps share each tile's steps in turn. Weights go from
//         memory to registers, DEPTH kilobytes in flight per warp, the first of them before the previous kernel
//         has finished. They meet x on the tensor cores, which costs no more for eight tokens than for one.
// Inputs: x passes through shared memory in windows of WINDOW_STEPS steps; for one token it usually fits whole.
// Norm:   a kernel that updates the stream also writes x * norm weights and each tile's sum of squares. The next
//         one finishes the RMSNorm by scaling its results, so the norm has no launch of its own.
// Bytes:  W once. A 4096 x 4096 matrix in bf16 is 33.6 MB: 11 us at 3 TB/s.
// Order:  no atomics and no traffic between blocks, so every run gives the same bits.
#include "matrix.cuh"
#if RING == 2
#include "hopper.cuh"
#endif

constexpr int THREADS = 32 * TILES * SPLIT;
constexpr int STEPS = COLUMNS / STEP_COLUMNS;
constexpr int TURNS = ceil_div(STEPS, SPLIT);
constexpr int WINDOW_TURNS = WINDOW_STEPS / SPLIT;
constexpr int WINDOWS = ceil_div(STEPS, WINDOW_STEPS);
constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);
// A scale that covers a whole step can multiply the step's f32 sums instead of every weight.
constexpr bool SCALE_SUMS = GROUP >= STEP_COLUMNS;
static_assert(COLUMNS % STEP_COLUMNS == 0 && WINDOW_STEPS % SPLIT == 0);

struct Input {
  const bf16* values;
  int stride, tokens;
  const float* squares;  // [token][parts]: the sums that finish the norm; null if the values are final
  int parts;
  float inverse_width, epsilon;
};

struct Destination {
  void* values;  // for ToStream, the f32 stream
  bf16* weighted;
  float* squares;
  const float* norm_weights;
  int stride;
};

constexpr int STEP_GROUPS = GROUP > 0 ? ceil_div(STEP_COLUMNS, GROUP_COLUMNS) : 0;
struct Shared {
#if RING
  uint4 ring[TILES * SPLIT][DEPTH][64 + 4 * STEP_GROUPS];
#endif
  uint4 windows[smaller(WINDOWS, 2)][WINDOW_STEPS][PAIRS][TOKENS][4];  // a warp reads one [TOKENS][4] at a time
  float sums[TILES][SPLIT][TOKENS][16];
#if RING == 2
  Barrier full[TILES * SPLIT][DEPTH];
#endif
  float token_scales[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A lane's share of one step.
struct Slot {
  uint4 top, bottom;
  uint2 scales;
};

constexpr int WINDOW_RUNS = smaller(WINDOW_STEPS, STEPS) * STEP_COLUMNS / 8;
constexpr int WINDOW_ROUNDS = ceil_div(TOKENS * WINDOW_RUNS, THREADS);

// Calls `move(round, to, from)` on this thread's runs of a window of x.
template <class Move> INLINE void each_run(Shared& shared, const Input& x, u32 window, Move move) {
  UNROLL for (int round = 0; round < WINDOW_ROUNDS; round++) {
    const u32 index = threadIdx.x + round * THREADS, token = index / WINDOW_RUNS, run = index % WINDOW_RUNS;
    const u32 column = (window * WINDOW_RUNS + run) * 8;
    if (token >= x.tokens || (COLUMNS % (8 * WINDOW_RUNS) != 0 && column >= COLUMNS)) continue;
    move(round, &shared.windows[window % 2][run / (4 * PAIRS)][run % PAIRS][token][run / PAIRS % 4],
         (const uint4*)(x.values + (token * x.stride + column)));
  }
}

INLINE void start_window(Shared& shared, const Input& x, int window) {
  each_run(shared, x, window, [](int, uint4* to, const uint4* from) { copy_16_async(to, from); });
}

INLINE void finish_norm(Shared& shared, const Input& x) {
  constexpr int PARTS = ceil_div(COLUMNS, 128) * 8;
  const bool pending = OUTPUT != ToStream && x.squares;
#pragma unroll 1
  for (int token = THREADS / 32 - 1 - warp_index(); token < x.tokens; token += THREADS / 32) {
    float4 four = {};
    UNROLL for (int first = 0; first < PARTS; first += 128) {
      const int part = first + 4 * lane_index();
      if (pending && part < PARTS) four = four + *(const float4*)(x.squares + token * x.parts + part);
    }
    const float total = warp_sum((four.x + four.y) + (four.z + four.w));
    if (lane_index() == 0) shared.token_scales[token] = pending ? rsqrtf(total * x.inverse_width + x.epsilon) : 1.0f;
  }
}

INLINE void multiply(float (&sums)[TOKEN_TILES][4], const Slot& slot, const uint4 (&x)[PAIRS][TOKENS][4]) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  const Unpacker top(slot.scales.x), bottom(slot.scales.y);
  float unscaled[TOKEN_TILES][4] = {};
  UNROLL for (int i = 0; i < PAIRS; i++) {
    const uint4 top_run = top.run<!SCALE_SUMS>(slot.top, i), bottom_run = bottom.run<!SCALE_SUMS>(slot.bottom, i);
    UNROLL for (int n = 0; n < TOKEN_TILES; n++) {
      mma_runs(SCALE_SUMS ? unscaled[n] : sums[n], top_run, bottom_run, x[i][(8 * n + g) % TOKENS][t]);
    }
  }
  if constexpr (SCALE_SUMS) {
    UNROLL for (int n = 0; n < TOKEN_TILES; n++) {
      UNROLL for (int i = 0; i < 4; i++) sums[n][i] += unscaled[n][i] * (i < 2 ? top : bottom).scale;
    }
  }
}

// Writes one row of one token. Half a warp holds a tile's 16 rows.
INLINE void write(const Destination& y, int token, int row, float value, float norm_weight, bool wanted) {
  const int at = token * y.stride + row;
  if constexpr (OUTPUT == ToSwiGlu) {
    const float up = __shfl_xor_sync(ALL_LANES, value, 8);
    if (wanted && row % 16 < 8) ((bf16*)y.values)[token * y.stride + row / 16 * 8 + row % 8] = to_bf16(swiglu(value, up));
  } else if constexpr (OUTPUT == ToStream) {
    const float squares = warp_sum<1, 16>(value * value);
    if (!wanted) return;
    ((float*)y.values)[at] = value;
    y.weighted[at] = to_bf16(value * norm_weight);
    if (row % 16 == 0) y.squares[at / 16] = squares;
  } else if (wanted) {
    if constexpr (OUTPUT == ToF32) ((float*)y.values)[at] = value;
    else ((bf16*)y.values)[at] = to_bf16(value);
  }
}

KERNEL(larger(THREADS, 512), BLOCKS_PER_SM) gemv(Matrix w, Input x, Destination y) {
  extern __shared__ uint4 dynamic_shared[];
  Shared& shared = *(Shared*)dynamic_shared;
  const int warp = warp_index(), lane = lane_index(), g = lane / 4, t = lane % 4;
  const int tile = warp % TILES, part = warp / TILES;
  const int wanted_row = (blockIdx.x * TILES + tile) * 16, first_row = min(wanted_row, w.rows - 16);
  w.columns = COLUMNS;

#if RING
  const u8* codes = w.chunk(first_row, 4 * part) + 16 * lane;
  const u32* scales = w.group_scale(first_row, 0) + lane / 4 * PANEL_ROWS + lane % 4 * 4;
  const auto has_step = [&](int turn) { return STEPS % SPLIT == 0 ? turn < TURNS : turn * SPLIT + part < STEPS; };
#if RING == 2
  if (lane < DEPTH) shared.full[warp][lane].init(1);
  publish_barriers();
  __syncwarp();
  const u8* tile_codes = w.chunk(first_row, 4 * part);
  const u32* tile_scales = w.group_scale(first_row, 0);
  const auto fetch = [&](int slot, u32 turn) {
    if (!has_step(turn) || !elect_one()) return;
    uint4* to = shared.ring[warp][slot];
    Barrier& full = shared.full[warp][slot];
    full.arrive_expecting(sizeof(shared.ring[0][0]));
    copy_bulk_once(to, tile_codes + turn * (SPLIT * PANEL_STEP_BYTES), 2 * ATOM_BYTES, full);
    UNROLL for (int group = 0; group < STEP_GROUPS; group++) {
      copy_bulk_once(to + 64 + 4 * group, tile_scales + ((turn * SPLIT + part) * STEP_COLUMNS / GROUP_COLUMNS + group) * PANEL_ROWS, 64, full);
    }
  };
#else
  const auto fetch = [&](int slot, u32 turn) {
    uint4* to = shared.ring[warp][slot] + lane;
    if (has_step(turn)) {
      copy_16_async(to, codes + turn * (SPLIT * PANEL_STEP_BYTES));
      copy_16_async(to + 32, codes + turn * (SPLIT * PANEL_STEP_BYTES) + ATOM_BYTES);
      if (lane < 4 * STEP_GROUPS) copy_16_async(to + 64, scales + (turn * SPLIT + part) * STEP_COLUMNS / GROUP_COLUMNS * PANEL_ROWS);
    }
    end_async_group();
  };
#endif
  if (EARLY) let_next_kernel_start();
  UNROLL for (int d = 0; d < DEPTH; d++) fetch(d, d);
#else
  const u8* codes = w.chunk(first_row + g, 4 * part + t);
  const u32* scales = w.group_scale(first_row + g, 0);
  const auto has_step = [&](int turn) { return STEPS % SPLIT == 0 ? turn < TURNS : turn * SPLIT + part < STEPS; };
  const auto fetch = [&](Slot& slot, int turn) {
    if (!has_step(turn)) return;
    slot.top = load_once(codes + turn * (SPLIT * PANEL_STEP_BYTES));
    slot.bottom = load_once(codes + turn * (SPLIT * PANEL_STEP_BYTES) + ATOM_BYTES);
    if constexpr (GROUP > 0) {
      const u32 column = (turn * SPLIT + part) * STEP_COLUMNS + (SCALE_SUMS ? 0 : t * CHUNK_COLUMNS);
      slot.scales = load_pair_once(scales + column / GROUP_COLUMNS * PANEL_ROWS);
    }
  };
  if (EARLY) let_next_kernel_start();
  Slot slots[DEPTH] = {};
  UNROLL for (int d = 0; d < DEPTH; d++) fetch(slots[d], d);
#endif
  UNROLL for (int d = DEPTH; d < DEPTH + AHEAD; d++) {
    if (has_step(d)) prefetch_to_l2(w.chunk(first_row, 4 * (d * SPLIT + part)) + 32 * lane);
  }

  // What this thread will write, fetched now so that the tail of the kernel waits for nothing.
  const int row = first_row + lane % 16, first_token = 2 * part + lane / 16;
  const float row_scale = w.row_scale(row), bias = w.row_bias(row);
  const float norm_weight = OUTPUT == ToStream ? y.norm_weights[row] : 0.0f;
  const auto residual = [&](int token) {
    return OUTPUT == ToStream && token < x.tokens && wanted_row < w.rows ? ((const float*)y.values)[token * y.stride + row] : 0.0f;
  };

  wait_for_previous_kernel();
  if (!EARLY) let_next_kernel_start();
#if RING
  uint4 incoming[WINDOW_ROUNDS];
  const auto load_window = [&](int window) { each_run(shared, x, window, [&](int round, uint4*, const uint4* from) { incoming[round] = *from; }); };
  const auto store_window = [&](int window) { each_run(shared, x, window, [&](int round, uint4* to, const uint4*) { *to = incoming[round]; }); };
  load_window(0);
#else
  start_window(shared, x, 0);
#endif
  const float first_residual = residual(first_token);
  finish_norm(shared, x);

  float sums[TOKEN_TILES][4] = {};
#if RING
  int slot = 0, lap = 0;
#pragma unroll 1
  for (int window = 0; window < WINDOWS; window++) {
    store_window(window);
    __syncthreads();
    if (window + 1 < WINDOWS) load_window(window + 1);
#pragma unroll 2
    for (int window_turn = 0; window_turn < WINDOW_TURNS; window_turn++) {
      const int turn = window * WINDOW_TURNS + window_turn;
      if (!has_step(turn)) break;
#if RING == 2
      shared.full[warp][slot].wait(lap);
#else
      wait_for_async_groups<DEPTH - 1>();
      __syncwarp();
#endif
      const uint4* from = shared.ring[warp][slot];
      Slot step = {from[atom_offset(g, t) / 16], from[32 + atom_offset(g, t) / 16]};
      if (GROUP > 0) step.scales = ((const uint2*)(from + 64))[t * CHUNK_COLUMNS / GROUP_COLUMNS * 8 + g];
      multiply(sums, step, shared.windows[window % 2][window_turn * SPLIT + part]);
      __syncwarp();
      fetch(slot, turn + DEPTH);
      if (++slot == DEPTH) slot = 0, lap ^= 1;
    }
  }
#else
#pragma unroll 1
  for (int first_turn = 0; first_turn < TURNS; first_turn += DEPTH) {
    UNROLL for (int d = 0; d < DEPTH; d++) {
      const u32 turn = first_turn + d, window = WINDOWS == 1 ? 0 : turn / WINDOW_TURNS;
      const u32 window_turn = turn - window * WINDOW_TURNS;
      if (window_turn == 0 && turn < TURNS) {
        wait_for_async_copies();
        __syncthreads();  // this window is in, and every warp has left the one that is overwritten next
        if (window + 1 < WINDOWS) start_window(shared, x, window + 1);
      }
      if (has_step(turn)) multiply(sums, slots[d], shared.windows[window % 2][window_turn * SPLIT + part]);
      if (TURNS > DEPTH) fetch(slots[d], turn + DEPTH);
    }
  }
#endif

  UNROLL for (int n = 0; n < TOKEN_TILES; n++) {
    UNROLL for (int i = 0; i < 4; i++) {
      const int token = 8 * n + 2 * t + i % 2;
      if (token < TOKENS) shared.sums[tile][part][token][g + i / 2 * 8] = sums[n][i];
    }
  }
  __syncthreads();
  UNROLL for (int round = 0; round < ceil_div(TOKENS, 2 * SPLIT); round++) {
    const int token = first_token + round * 2 * SPLIT, read = min(token, x.tokens - 1);
    float value = 0;
    UNROLL for (int p = 0; p < SPLIT; p++) value += shared.sums[tile][p][read][lane % 16];
    value = value * row_scale * shared.token_scales[read] + bias + (round == 0 ? first_residual : residual(token));
    write(y, token, row, value, norm_weight, token < x.tokens && wanted_row < w.rows);
  }
}
