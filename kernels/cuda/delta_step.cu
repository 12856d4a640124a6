// Gated DeltaNet a token at a time: convolution, gates, the update of the state and the gated norm in one launch.
//
// Given:  the heads.
// Work:   a block takes one value head of one run, with the state in registers, fetched while the previous kernel still
//         runs. One pass over it gives both S'k and S'q, since the updated state's S'q follows from them and k.q.
// Log:    the inputs of a draft go to the slot's log, and the next step redoes those that were right. Plain decoding
//         uses it too, to write the state only every few tokens: redoing a token takes less time than writing it.
// Bytes:  the state in, and perhaps out: 68 KB a head each way, whatever the number of tokens.
// Order:  a token's arithmetic is the same wherever its run starts, so any chunking gives the same bits.
#include "delta.cuh"

constexpr int THREADS = 2 * SIZE, WARPS = THREADS / 32;
// Reads would pause while blocks compute and write, so each starts a later block's state on its way. From further
// ahead, the states that are written meanwhile push it out of L2 again.
constexpr int BLOCKS_AHEAD = 64;

struct Shared {
  float4 keys_and_queries[SIZE / 2];      // two channels of the key, then of the query, before they are scaled
  float4 products[WARPS / 2];             // each warp's k.k, q.q and k.q
  float4 taps[3][SIZE], inputs[3][SIZE];  // of the convolution, oldest first; the state leaves no registers for them
  float values[SIZE], squares[WARPS];
  Run run;
  Logged log[LOG_TOKENS];
};

// A thread's channel of one part of the convolution.
struct Channel {
  Shared& shared;
  int part, i = threadIdx.x % SIZE;

  INLINE void load(const Delta& layer, int slot, int head) const {
    const auto input = [&](int age) { return slot < 0 ? 0.0f : low(layer.state(slot, head).inputs[part][age][i]); };
    shared.taps[part][i] = layer.taps[layer.channel(part, head) + i];
    shared.inputs[part][i] = {input(0), input(1), input(2), 0};
  }

  INLINE bf16 input(const bf16* row, int head) const { return row[Delta::channel(part, head) + i]; }

  INLINE float next(float now) const {
    const float4 past = shared.inputs[part][i];
    shared.inputs[part][i] = {past.y, past.z, now, 0};
    return convolve(shared.taps[part][i], past.x, past.y, past.z, now);
  }

  INLINE void store(HeadState& to) const {
    const float4 past = shared.inputs[part][i];
    to.inputs[part][0][i] = to_bf16(past.x), to.inputs[part][1][i] = to_bf16(past.y),
    to.inputs[part][2][i] = to_bf16(past.z);
  }
};

// Updates a warp's columns of the state by one token, and gives the outputs of the lane's two.
INLINE float2 update(StateTile& state, const Shared& shared, int column, float decay, float beta) {
  const float4* keys_and_queries = shared.keys_and_queries + lane_index() % 4;
  float recalled[2] = {}, seen[2] = {}, written[2], out[2];
  UNROLLED_FOR (int i = 0; i < SIZE / 4; i++) {
    const float4 kq = keys_and_queries[i / 2 * 4];
    recalled[i % 2] = fmaf(state.values[2 * i], kq.x, fmaf(state.values[2 * i + 1], kq.y, recalled[i % 2]));
    seen[i % 2] = fmaf(state.values[2 * i], kq.z, fmaf(state.values[2 * i + 1], kq.w, seen[i % 2]));
  }
  const float4 products = (shared.products[0] + shared.products[1]) + (shared.products[2] + shared.products[3]);
  const float key_scale = rsqrtf(products.x + LENGTH_EPSILON);
  const float query_scale = rsqrtf(products.y + LENGTH_EPSILON) * QUERY_SCALE;
  UNROLLED_FOR (int r = 0; r < 2; r++) {
    const float error = shared.values[column + 8 * r] - decay * key_scale * warp_sum<1, 4>(recalled[r]);
    written[r] = beta * key_scale * error;
    out[r] = query_scale * fmaf(decay, warp_sum<1, 4>(seen[r]), products.z * written[r]);
  }
  asm volatile("" ::: "memory");  // reading the keys again is cheaper than keeping them in registers
  UNROLLED_FOR (int i = 0; i < SIZE / 4; i++) {
    const float2 k = *(const float2*)&keys_and_queries[i / 2 * 4];
    state.values[2 * i] = fmaf(k.x, written[i % 2], decay * state.values[2 * i]);
    state.values[2 * i + 1] = fmaf(k.y, written[i % 2], decay * state.values[2 * i + 1]);
  }
  return {out[0], out[1]};
}

KERNEL(THREADS, 2) delta_step(Delta layer) {
  __shared__ Shared shared;
  let_next_kernel_start();
  const int head = blockIdx.x % VALUE_HEADS, warp = warp_index(), lane = lane_index();
  const Run& run = layer.runs[blockIdx.x / VALUE_HEADS];
  const int first_row = run.first_row, tokens = run.tokens;
  if (tokens == 0) {
    // One block must wait even if none has work, or the next kernel could overtake the previous one.
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }
  const int later = min(blockIdx.x + BLOCKS_AHEAD, gridDim.x - 1), redone = run.redone;
  const int later_slot = layer.runs[later / VALUE_HEADS].from, later_redone = layer.runs[later / VALUE_HEADS].redone;
  StateTile state(layer, run.from, head, warp);
  for (int i = threadIdx.x; i < redone * int(sizeof(Logged) / 16); i += THREADS)
    copy_16_async((uint4*)shared.log + i, (const uint4*)layer.state(run.from, head).log + i);
  if (threadIdx.x == 0 && later == blockIdx.x + BLOCKS_AHEAD && later_slot >= 0) {
    const HeadState& ahead = layer.state(later_slot, later % VALUE_HEADS);
    prefetch_range_to_l2(&ahead, (const u8*)(ahead.log + later_redone) - (const u8*)&ahead);
  }
  // Half the threads convolve a channel of the key and of the query, and the others one of the value.
  const bool has_keys = threadIdx.x < SIZE;
  const Channel first{shared, has_keys ? Key : Value}, second{shared, Query};
  first.load(layer, run.from, head);
  if (has_keys) second.load(layer, run.from, head);
  const int column = 16 * warp + lane / 4, own_column = column + lane % 2 * 8;
  const float norm_weight = layer.norm_weights[own_column];
  if (threadIdx.x == 0) shared.run = run;
  wait_for_async_copies();
  __syncthreads();

#pragma unroll 1
  for (int token = -redone; token < tokens; token++) {
    if (token == 0) wait_for_previous_kernel();
    const int row = first_row + token;
    bf16 now, query_now, z = 0;
    float decay, beta;
    if (token < 0) {
      const Logged& entry = shared.log[shared.run.redone + token];
      now = entry.inputs[first.part][first.i], query_now = entry.inputs[Query][first.i];
      decay = entry.decay, beta = entry.beta;
    } else {
      const bf16* inputs = layer.row(row);
      z = inputs[CHANNELS + head * SIZE + own_column];
      now = first.input(inputs, head), query_now = second.input(inputs, head);
      decay = __expf(layer.log_decay(row, head)), beta = layer.beta(row, head);
    }
    if (token >= shared.run.settled) {
      Logged& entry = layer.state(shared.run.to, head).log[shared.run.first_entry + token - shared.run.settled];
      entry.inputs[first.part][first.i] = now;
      if (has_keys) entry.inputs[Query][first.i] = query_now;
      if (threadIdx.x == 0) entry.decay = decay, entry.beta = beta;
    }
    const float k = first.next(low(now));
    if (has_keys) {
      const float q = second.next(low(query_now));
      float* to = (float*)&shared.keys_and_queries[threadIdx.x / 2] + threadIdx.x % 2;
      to[0] = k, to[2] = q;
      const float4 products = {warp_sum(k * k), warp_sum(q * q), warp_sum(k * q), 0};
      if (lane == 0) shared.products[warp] = products;
    } else {
      shared.values[threadIdx.x - SIZE] = k;
    }
    __syncthreads();

    const float2 out = update(state, shared, column, decay, beta);
    if (token < 0) {
      __syncthreads();
      continue;
    }
#pragma unroll 1
    for (int end = 0; end < ENDS; end++) {
      if (shared.run.ends[end] != token + 1) continue;
      HeadState& to = layer.state(shared.run.slots[end], head);
      state.store(to, warp), first.store(to);
      if (has_keys) second.store(to);
    }
    const float squares = warp_sum<4, 32>(fmaf(out.x, out.x, out.y * out.y));
    if (lane == 0) shared.squares[warp] = squares;
    __syncthreads();  // also keeps the next token from overwriting what this one reads

    const float scale = rsqrtf(warp_sum<1, WARPS>(shared.squares[lane % WARPS]) / SIZE + layer.epsilon);
    const float normed = (lane % 2 ? out.y : out.x) * scale * norm_weight;
    if (lane % 4 < 2) layer.result(row, head)[own_column] = to_bf16(gated<Silu>(low(z), normed));
  }
}
