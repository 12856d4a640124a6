// All that a chunk of Gated DeltaNet can know without its state: convolved inputs, and each token's Record.
//
// Given:  the heads.
// Maths:  with G[i][j] the decay from token j to token i, the updates of a chunk solve a triangular system:
//         solve = G * inverse(1 + beta K K' below the diagonal) * beta, and scores = G * Q K', element by element.
// Work:   a block takes one key head of one chunk, with the value heads that share it. The two products run on tensor
//         cores. Then a warp inverts a head's triangle in f32, a column to a lane: 32 tokens are what makes that fit.
#include "delta.cuh"

constexpr int THREADS = 128, WARPS = THREADS / 32;

struct Shared {
  bf16 rows[2][CHUNK_TOKENS][PADDED_SIZE];            // [Query or Key]
  float products[2][CHUNK_TOKENS][CHUNK_TOKENS + 4];  // with the keys
};

// Half a warp takes four tokens of a head, eight channels to a lane. Tokens past the chunk's end are not written out.
INLINE void convolve_head(const ChunkArguments& arguments, Shared& shared, const Run& run, Chunk chunk, int part,
                          int head) {
  const Delta& layer = arguments.layer;
  const int first = threadIdx.x / 16 * 4, column = threadIdx.x % 16 * 8, channel = layer.channel(part, head) + column;
  uint4 held[TAPS + 3];
  UNROLLED_FOR (int i = 0; i < TAPS + 3; i++)
    held[i] = layer.inputs(run, chunk.start + min(first + i - (TAPS - 1), chunk.tokens - 1), part, head, column);
  float results[4][8];
  UNROLLED_FOR (int c = 0; c < 8; c++) {
    const float4 taps = layer.taps[channel + c];
    const auto input = [&](int i) { return c % 2 ? high(word(held[i], c / 2)) : low(word(held[i], c / 2)); };
    UNROLLED_FOR (int i = 0; i < 4; i++)
      results[i][c] = convolve(taps, input(i), input(i + 1), input(i + 2), input(i + 3));
  }
  UNROLLED_FOR (int i = 0; i < 4; i++) {
    if (part != Value) {
      float squares = 0;
      UNROLLED_FOR (int c = 0; c < 8; c++) squares = fmaf(results[i][c], results[i][c], squares);
      const float scale = rsqrtf(warp_sum<1, 16>(squares) + LENGTH_EPSILON) * (part == Query ? QUERY_SCALE : 1.0f);
      UNROLLED_FOR (int c = 0; c < 8; c++) results[i][c] *= scale;
    }
    const uint4 eight = to_bf16x8(results[i]);
    if (part != Value) *(uint4*)&shared.rows[part][first + i][column] = eight;
    const u64 row = run.first_row + chunk.start + first + i;
    if (first + i < chunk.tokens) *(uint4*)(arguments.convolved + row * CHANNELS + channel) = eight;
  }
}

// A warp takes 16 queries, or 16 keys.
INLINE void multiply_by_keys(Shared& shared) {
  const int lane = lane_index(), part = warp_index() / 2, first = warp_index() % 2 * 16;
  float sums[CHUNK_TOKENS / 8][4] = {};
  UNROLLED_FOR (int column = 0; column < SIZE; column += 16) {
    const uint4 a = load_matrices(&shared.rows[part][first + lane % 16][column + lane / 16 * 8]);
    UNROLLED_FOR (int n = 0; n < CHUNK_TOKENS / 8; n += 2) {
      const uint4 b = load_matrices(&shared.rows[Key][8 * n + lane / 16 * 8 + lane % 8][column + lane / 8 % 2 * 8]);
      mma(sums[n], a.x, a.y, a.z, a.w, b.x, b.y);
      mma(sums[n + 1], a.x, a.y, a.z, a.w, b.z, b.w);
    }
  }
  UNROLLED_FOR (int i = 0; i < CHUNK_TOKENS / 4; i++) {
    float* to = &shared.products[part][first + lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2];
    *(float2*)to = {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
  }
}

// Lane j has column j of both triangles.
INLINE void write_records(const ChunkArguments& arguments, const Shared& shared, int first_row, int tokens, int head) {
  const int j = lane_index(), row = first_row + min(j, tokens - 1);
  const float beta = arguments.layer.beta(row, head);
  float log_decay = arguments.layer.log_decay(row, head);
  UNROLLED_FOR (int reach = 1; reach < 32; reach *= 2) {
    const float before = __shfl_up_sync(ALL_LANES, log_decay, reach);
    if (j >= reach) log_decay += before;
  }
  Record* records = arguments.records + u64(first_row) * VALUE_HEADS + head;
  if (j < tokens) records[j * VALUE_HEADS].log_decay = log_decay;

  float inverse[CHUNK_TOKENS];
  UNROLLED_FOR (int i = 0; i < CHUNK_TOKENS; i++) {
    float sums[2] = {};
    UNROLLED_FOR (int m = 0; m < i; m++) sums[m % 2] = fmaf(shared.products[Key][i][m], inverse[m], sums[m % 2]);
    inverse[i] = (i == j) - __shfl_sync(ALL_LANES, beta, i) * (sums[0] + sums[1]);
    const float since = __shfl_sync(ALL_LANES, log_decay, i) - log_decay, decay = i >= j ? __expf(since) : 0.0f;
    if (i >= tokens) continue;
    records[i * VALUE_HEADS].solve[j] = to_bf16(inverse[i] * decay * beta);
    records[i * VALUE_HEADS].scores[j] = to_bf16(shared.products[Query][i][j] * decay);
  }
}

KERNEL(THREADS, 4) delta_prepare(ChunkArguments arguments) {
  __shared__ __align__(16) Shared shared;
  const Chunk chunk = arguments.chunks[blockIdx.x / KEY_HEADS];
  const Run run = arguments.layer.runs[chunk.run];
  const int first_head = blockIdx.x % KEY_HEADS * SHARING;
  wait_for_previous_kernel();
  let_next_kernel_start();

#pragma unroll 1
  for (int i = 0; i < Value + SHARING; i++)
    convolve_head(arguments, shared, run, chunk, min(i, Value), first_head + max(i - Value, 0));
  __syncthreads();
  multiply_by_keys(shared);
  __syncthreads();
  for (int head = warp_index(); head < SHARING; head += WARPS)
    write_records(arguments, shared, run.first_row + chunk.start, chunk.tokens, first_head + head);
}
