// Walks a long run's chunks on tensor cores, carrying the state of Gated DeltaNet.
//
// Given:  the heads.
// Maths:  with d the decay from the chunk's start to each token, U = solve (V - d K S); O = d Q S + scores U; and
//         S = d[last] S + K' (d[last] / d) U.
// Work:   value columns are independent, so a warp takes 16 of them, transposed: its part of S stays in registers,
//         and each result is the next product's operand as it comes. A block is half a head, and fetches two chunks
//         ahead. S is kept in f32, and rounded to bf16 only as an operand.
#include "delta.cuh"

constexpr int THREADS = 128, STAGES = 3, HALF_COLUMNS = SIZE / 2;
constexpr int SUMS = CHUNK_TOKENS / 2;  // a lane's share of 16 columns by a chunk

struct Stage {
  bf16 keys[CHUNK_TOKENS][PADDED_SIZE], queries[CHUNK_TOKENS][PADDED_SIZE], values[CHUNK_TOKENS][HALF_COLUMNS + 8];
  Record records[CHUNK_TOKENS];
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES);

// Rows past the chunk's end repeat its last token.
INLINE void fetch(Stage& stage, const ChunkArguments& arguments, int first_row, int tokens, int head, int half) {
  const int piece = threadIdx.x % 16;
  UNROLLED_FOR (int first = 0; first < CHUNK_TOKENS; first += THREADS / 16) {
    const int token = first + threadIdx.x / 16;
    const u64 row = first_row + min(token, tokens - 1);
    const bf16* from = arguments.convolved + row * CHANNELS + 8 * piece;
    copy_16_async(&stage.keys[token][8 * piece], from + Delta::channel(Key, head));
    copy_16_async(&stage.queries[token][8 * piece], from + Delta::channel(Query, head));
    if (8 * piece < HALF_COLUMNS)
      copy_16_async(&stage.values[token][8 * piece], from + Delta::channel(Value, head) + half * HALF_COLUMNS);
    const uint4* record = (const uint4*)(arguments.records + row * VALUE_HEADS + head);
    if (16 * piece < sizeof(Record)) copy_16_async((uint4*)&stage.records[token] + piece, record + piece);
  }
}

INLINE void mma(float* sums, const u32* a, u32 b0, u32 b1) { mma(sums, a[0], a[1], a[2], a[3], b0, b1); }

// sums += a * triangle', where the lane gives the triangle's row of token `lane % 8`.
INLINE void add_triangle(float (&sums)[SUMS], const u32 (&a)[SUMS / 2], const bf16* row) {
  UNROLLED_FOR (int n = 0; n < CHUNK_TOKENS / 8; n++) {
    const uint4 b = load_matrices((const u8*)(row + lane_index() / 8 * 8) + 8 * n * sizeof(Record));
    mma(sums + 4 * n, a, b.x, b.y);
    if (n >= 2) mma(sums + 4 * n, a + 4, b.z, b.w);
  }
}

// The token of a lane's sum number `i`.
INLINE int token_of(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

INLINE void advance(StateTile& state, float (&out)[SUMS], const Stage& stage, int tokens, int warp) {
  const int lane = lane_index();
  float recalled[SUMS] = {}, updates[SUMS] = {};
  u32 fragments[SIZE / 4], operand[SUMS / 2];
  to_fragments(state.values, fragments);
  UNROLLED_FOR (int column = 0; column < SIZE; column += 32) {
    UNROLLED_FOR (int n = 0; n < CHUNK_TOKENS / 8; n++) {
      const uint4 k = load_matrices(&stage.keys[8 * n + lane % 8][column + lane / 8 * 8]);
      const uint4 q = load_matrices(&stage.queries[8 * n + lane % 8][column + lane / 8 * 8]);
      const u32* a = fragments + column / 4;
      mma(recalled + 4 * n, a, k.x, k.y), mma(out + 4 * n, a, q.x, q.y);
      mma(recalled + 4 * n, a + 4, k.z, k.w), mma(out + 4 * n, a + 4, q.z, q.w);
    }
  }

  const float last = stage.records[CHUNK_TOKENS - 1].log_decay, whole = __expf(last);
  float remaining[SUMS];
  UNROLLED_FOR (int first = 0; first < SUMS; first += 8) {
    const int token = 2 * first + lane / 16 * 8 + lane % 8;
    const uint4 v = load_matrices_transposed(&stage.values[token][16 * warp + lane / 8 % 2 * 8]);
    UNROLLED_FOR (int i = first; i < first + 8; i++) {
      const float log_decay = stage.records[token_of(i)].log_decay, decay = __expf(log_decay);
      const bf16x2 pair = word(v, i % 8 / 2);
      recalled[i] = fmaf(-decay, recalled[i], i % 2 ? high(pair) : low(pair));
      out[i] *= decay;
      remaining[i] = token_of(i) < tokens ? __expf(last - log_decay) : 0.0f;
    }
  }
  to_fragments(recalled, operand);
  add_triangle(updates, operand, stage.records[lane % 8].solve);
  to_fragments(updates, operand);
  add_triangle(out, operand, stage.records[lane % 8].scores);

  UNROLLED_FOR (int i = 0; i < SUMS; i++) updates[i] *= remaining[i];
  to_fragments(updates, operand);
  UNROLLED_FOR (int i = 0; i < SIZE / 2; i++) state.values[i] *= whole;
  UNROLLED_FOR (int first = 0; first < CHUNK_TOKENS; first += 16) {
    UNROLLED_FOR (int column = 0; column < SIZE; column += 16) {
      const uint4 k = load_matrices_transposed(&stage.keys[first + lane % 16][column + lane / 16 * 8]);
      mma(state.values + column / 2, operand + first / 4, k.x, k.y);
      mma(state.values + column / 2 + 4, operand + first / 4, k.z, k.w);
    }
  }
}

// The convolution's inputs at the three tokens before `end`.
INLINE void store_inputs(HeadState& to, const Delta& layer, const Run& run, int end, int head) {
  for (int i = threadIdx.x; i < sizeof(to.inputs) / 16; i += THREADS) {
    const int part = i / 16 / (TAPS - 1), age = i / 16 % (TAPS - 1), column = i % 16 * 8;
    *(uint4*)&to.inputs[part][age][column] = layer.inputs(run, end - (TAPS - 1) + age, part, head, column);
  }
}

KERNEL(THREADS) delta_scan(ChunkArguments arguments) {
  extern __shared__ __align__(16) u8 dynamic_shared[];
  Stage* stages = (Stage*)dynamic_shared;
  const Delta& layer = arguments.layer;
  const int half = blockIdx.x % 2, head = blockIdx.x / 2 % VALUE_HEADS, warp = warp_index(), tile = 4 * half + warp;
  const Run& listed = layer.runs[blockIdx.x / 2 / VALUE_HEADS];
  const Run run = listed;
  StateTile state(layer, run.from, head, tile);
  wait_for_previous_kernel();
  let_next_kernel_start();

  int fetched = 0;
  const auto fetch_next = [&](int slot) {
    const int end = run.chunk_end(fetched);
    if (fetched < run.tokens) fetch(stages[slot], arguments, run.first_row + fetched, end - fetched, head, half);
    end_async_group();
    fetched = end;
  };
  UNROLLED_FOR (int slot = 0; slot < STAGES - 1; slot++) fetch_next(slot);
#pragma unroll 1
  for (int start = 0, end, slot = 0; start < run.tokens; start = end, slot = (slot + 1) % STAGES) {
    wait_for_async_groups<STAGES - 2>();
    __syncthreads();  // this stage is in, and every warp has left the one before it
    fetch_next((slot + STAGES - 1) % STAGES);
    end = run.chunk_end(start);
    float out[SUMS] = {};
    advance(state, out, stages[slot], end - start, warp);

    UNROLLED_FOR (int i = 0; i < SUMS / 2; i++) {
      const bf16x2 pair = transpose(to_bf16x2(out[2 * i], out[2 * i + 1]));
      const int token = start + i / 2 * 8 + lane_index() / 4, column = 16 * tile + i % 2 * 8 + lane_index() % 4 * 2;
      if (token < end) *(bf16x2*)(layer.result(run.first_row + token, head) + column) = pair;
    }
    if (run.chunk_end(end - 1) != end) continue;
#pragma unroll 1
    for (int i = 0; i < ENDS; i++) {
      if (listed.ends[i] != end) continue;
      HeadState& to = layer.state(listed.slots[i], head);
      state.store(to, tile);
      if (half == 0) store_inputs(to, layer, run, end, head);
    }
  }
}
