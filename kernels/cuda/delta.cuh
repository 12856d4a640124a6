// Gated DeltaNet: what its kernels share.
//
// Given:  KEY_HEADS, VALUE_HEADS.
// Maths:  queries, keys and values pass a causal convolution and SiLU, and the first two are scaled to unit length.
//         Each value head has a matrix S. For each token, S = decay S; S += k (beta (v - S'k))'; o = S'q / sqrt(SIZE).
//         The result is RMSNorm(o) silu(z).
// Layout: a token's row is all queries, all keys, all values, all z. A slot of the state has a HeadState for each value
//         head; each keeps its own copy of the convolution's inputs, so that no block reads what another writes.
#pragma once
#include "common.cuh"

constexpr int SIZE = 128, TAPS = 4, ENDS = 4, CHUNK_TOKENS = 32, LOG_TOKENS = 7;
constexpr int SHARING = VALUE_HEADS / KEY_HEADS, CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * SIZE;
constexpr float LENGTH_EPSILON = 1e-6f, QUERY_SCALE = 0.08838835f;

enum Part { Query, Key, Value };

// Consecutive tokens of one sequence.
struct Run {
  int first_row, tokens;         // no tokens in the runs that pad a batch to its graph's size
  int from;                      // the slot of the state before them, or negative for zeros
  int ends[ENDS], slots[ENDS];   // the state after ends[i] tokens goes to slots[i]; zero if unused
  int redone;                    // the tokens in the log of `from` that come before the run
  int to, settled, first_entry;  // the run's tokens from `settled` on go to the log of `to`, from this entry on

  // A chunk ends where a state is wanted.
  INLINE int chunk_end(int start) const {
    int end = start + CHUNK_TOKENS;
    UNROLLED_FOR (int i = 0; i < ENDS; i++) end = ends[i] > start ? min(end, ends[i]) : end;
    return end;
  }
};

// A token that has not changed its slot's state yet.
struct alignas(16) Logged {
  bf16 inputs[3][SIZE];
  float decay, beta;
};

struct alignas(128) HeadState {
  float4 matrix[SIZE / 16][SIZE / 8][32];  // S' as tensor-core sums: [16 value columns][8 key columns][lane]
  bf16 inputs[3][TAPS - 1][SIZE];          // [part][oldest first]
  Logged log[LOG_TOKENS];
};

struct Delta {
  const Run* runs;
  const bf16* projected;
  const float* gates;   // a token's row has each head's input to the decay, then each head's to beta
  const float4* taps;   // of each channel
  const float* decays;  // each head's rate, then each head's bias
  const float* norm_weights;
  float* states;
  bf16* out;
  int projected_stride, gate_stride, state_stride, out_stride;
  float epsilon;

  static INLINE int channel(int part, int head) {
    return (part * KEY_HEADS + (part == Value ? head : head / SHARING)) * SIZE;
  }
  INLINE HeadState& state(int slot, int head) const { return ((HeadState*)(states + u64(slot) * state_stride))[head]; }
  INLINE const bf16* row(int row) const { return projected + u64(row) * projected_stride; }
  INLINE bf16* result(int row, int head) const { return out + u64(row) * out_stride + head * SIZE; }

  INLINE float log_decay(int row, int head) const {
    const float x = gates[row * gate_stride + head] + decays[VALUE_HEADS + head];
    return -decays[head] * (fmaxf(x, 0) + log1pf(__expf(-fabsf(x))));
  }
  INLINE float beta(int row, int head) const { return sigmoid(gates[row * gate_stride + VALUE_HEADS + head]); }

  // Eight inputs of the convolution at a token of the run, or at one of the three before it.
  INLINE uint4 inputs(const Run& run, int token, int part, int head, int column) const {
    if (token >= 0) return *(const uint4*)(row(run.first_row + token) + channel(part, head) + column);
    return run.from < 0 ? uint4{} : *(const uint4*)&state(run.from, head).inputs[part][TAPS - 1 + token][column];
  }
};

INLINE float convolve(float4 taps, float oldest, float older, float old, float now) {
  return gated<Silu>(fmaf(taps.w, now, fmaf(taps.z, old, fmaf(taps.y, older, taps.x * oldest))), 1.0f);
}

// A warp's 16 value columns of S. Lane (g, t) holds columns g and g + 8, at keys 2t and 2t + 1 of every eight.
struct StateTile {
  float values[SIZE / 2];

  INLINE StateTile(const Delta& layer, int slot, int head, int tile) {
    UNROLLED_FOR (int n = 0; n < SIZE / 8; n++) {
      const uint4 four = slot < 0 ? uint4{} : load_once(&layer.state(slot, head).matrix[tile][n][lane_index()]);
      UNROLLED_FOR (int i = 0; i < 4; i++) values[4 * n + i] = __uint_as_float(word(four, i));
    }
  }

  INLINE void store(HeadState& to, int tile) const {
    UNROLLED_FOR (int n = 0; n < SIZE / 8; n++)
      to.matrix[tile][n][lane_index()] = {values[4 * n], values[4 * n + 1], values[4 * n + 2], values[4 * n + 3]};
  }
};

// ---- Long runs are cut into chunks, and take three launches: delta_prepare, delta_scan and delta_finish.

struct Chunk {
  int run, start, tokens;
};

// A token's row of its chunk's two lower triangles, for one value head.
struct alignas(16) Record {
  bf16 solve[CHUNK_TOKENS];   // turns the errors of the chunk's first state into the tokens' updates
  bf16 scores[CHUNK_TOKENS];  // how much of each update the token's query sees
  float log_decay;            // from the chunk's start through this token
};

struct ChunkArguments {
  Delta layer;
  const Chunk* chunks;
  bf16* convolved;  // [token][CHANNELS]
  Record* records;  // [token][value head]
};

// Rows of this many values put one run of eight rows in every bank.
constexpr int PADDED_SIZE = SIZE + 8;
