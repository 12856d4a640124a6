// Y = X W' for a small matrix of few columns, on the tensor cores of any supported card, through wmma.
//
// Given:  the matrix's format; OUTPUT and ACTIVATION; TOKENS, the tile's width.
// Work:   a block takes 128 rows by TOKENS tokens over one split of K, 64 columns at a time. While its eight warps
//         multiply one slab in shared memory, the next slab's codes are on their way to registers, to be unpacked
//         into the other buffer, and its inputs on their way straight there.
// Order:  each sum runs over K in order whatever the tile, so a token's result does not depend on the others.
#include "gemm.cuh"

constexpr int THREADS = 256, TILE_ROWS = 128;
constexpr int SLAB_COLUMNS = 64;
constexpr int SLAB_STRIDE = SLAB_COLUMNS + 8;  // 16 bytes of padding spread eight rows over all banks
constexpr int SUMS_STRIDE = TILE_ROWS + 8;     // wmma.store wants each column aligned to 32 bytes
constexpr int ROW_CHUNKS = SLAB_COLUMNS / CHUNK_COLUMNS;
constexpr int THREAD_CHUNKS = TILE_ROWS * ROW_CHUNKS / THREADS;
constexpr int WARP_TOKEN_TILES = TOKENS / 2 / 16;  // warps lie 4 by 2, each with two tiles of 16 rows

struct Slab {
  bf16 weights[TILE_ROWS][SLAB_STRIDE];
  bf16 inputs[TOKENS][SLAB_STRIDE];
};

union Shared {
  Slab slabs[2];
  float sums[TOKENS][SUMS_STRIDE];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

#define DEFINE_WMMA_LOAD(name, operand)                                                    \
  INLINE uint4 name(const bf16* corner) {                                                  \
    uint4 v;                                                                               \
    asm volatile("wmma.load." operand ".m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;" \
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)                              \
                 : "r"(shared_address(corner)), "r"(SLAB_STRIDE)                           \
                 : "memory");                                                              \
    return v;                                                                              \
  }
DEFINE_WMMA_LOAD(wmma_load_weights, "a.sync.aligned.row")
DEFINE_WMMA_LOAD(wmma_load_inputs, "b.sync.aligned.col")

INLINE void wmma(float (&c)[8], uint4 a, uint4 b) {
  asm volatile("wmma.mma.sync.aligned.row.col.m16n16k16.f32.bf16.bf16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
               "{%8, %9, %10, %11}, {%12, %13, %14, %15}, {%0, %1, %2, %3, %4, %5, %6, %7};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w));
}

INLINE void wmma_store_by_token(float* corner, const float (&c)[8]) {
  asm volatile("wmma.store.d.sync.aligned.col.m16n16k16.shared.f32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8}, %9;" ::"r"(
                   shared_address(corner)),
               "f"(c[0]), "f"(c[1]), "f"(c[2]), "f"(c[3]), "f"(c[4]), "f"(c[5]), "f"(c[6]), "f"(c[7]), "r"(SUMS_STRIDE)
               : "memory");
}

// A thread's share of a slab's weights. Neighbouring threads take neighbouring chunks of an atom.
struct Codes {
  static constexpr int ATOM_CHUNKS = smaller(ROW_CHUNKS, 4);
  uint4 chunks[THREAD_CHUNKS];
  ChunkScale scales[THREAD_CHUNKS];

  static INLINE int row(int c) { return (threadIdx.x + c * THREADS) / ATOM_CHUNKS % TILE_ROWS; }
  static INLINE int column(int c) {
    return (c * THREADS / (ATOM_CHUNKS * TILE_ROWS) * 4 + threadIdx.x % ATOM_CHUNKS) * CHUNK_COLUMNS;
  }

  INLINE void fetch(const Matrix& w, int first_row, u32 first_column) {
    UNROLLED_FOR (int c = 0; c < THREAD_CHUNKS; c++) {
      chunks[c] = *(const uint4*)w.chunk(first_row + row(c), (first_column + column(c)) / CHUNK_COLUMNS);
      scales[c] = chunk_scale(w, first_row + row(c), first_column + column(c));
    }
  }
  INLINE void unpack(Slab& slab) const {
    UNROLLED_FOR (int i = 0; i < THREAD_CHUNKS * PAIRS; i++) {
      const int c = i / PAIRS;
      *(uint4*)&slab.weights[row(c)][column(c) + i % PAIRS * 8] = unpack_run(Unpacker(scales[c]), chunks[c], i % PAIRS);
    }
  }
};

// The scales and biases of four consecutive rows.
struct RowTerms {
  float4 scales, biases;

  INLINE RowTerms(const Matrix& w, int row, int split)
      : scales{w.row_scale(row), w.row_scale(row + 1), w.row_scale(row + 2), w.row_scale(row + 3)},
        biases(split ? float4{}
                     : float4{w.row_bias(row), w.row_bias(row + 1), w.row_bias(row + 2), w.row_bias(row + 3)}) {}

  INLINE float4 finish(const float* sums) const { return *(const float4*)sums * scales + biases; }
};

// A thread writes the same four results of every few tokens.
INLINE void write_tile(const Shared& shared, const Matrix& w, const Product& y, int first_row, int first_token,
                       int split) {
  constexpr bool GATES = OUTPUT == ToGated;
  constexpr int QUADS = TILE_ROWS / (GATES ? 8 : 4);
  const int quad = threadIdx.x % QUADS, row = GATES ? quad / 2 * 16 + quad % 2 * 4 : 4 * quad;
  const RowTerms terms(w, first_row + row, split), up_terms(w, first_row + row + 8 * GATES, split);
  for (int token = threadIdx.x / QUADS; token < min(TOKENS, y.tokens - first_token); token += THREADS / QUADS) {
    float4 v = terms.finish(&shared.sums[token][row]);
    if (GATES) v = gated<ACTIVATION>(v, up_terms.finish(&shared.sums[token][row + 8]));
    const u64 at = u64(split * y.tokens + first_token + token) * y.stride + first_row / (1 + GATES) + 4 * quad;
    if constexpr (OUTPUT == ToF32) *(float4*)((float*)y.values + at) = v;
    else *(uint2*)((bf16*)y.values + at) = to_bf16x4(v);
  }
}

struct WmmaArguments {
  Matrix w;
  const bf16* x;
  int x_stride;
  Product y;
};

KERNEL(THREADS, 1) gemm_wmma(WmmaArguments arguments) {
  const Matrix& w = arguments.w;
  const Product& y = arguments.y;
  extern __shared__ __align__(128) u8 dynamic_shared[];
  Shared& shared = *(Shared*)dynamic_shared;
  const int first_token = blockIdx.x * TOKENS, first_row = blockIdx.y * TILE_ROWS, split = blockIdx.z;
  const int warp_row = warp_index() % 4 * 32, warp_token = warp_index() / 4 * (TOKENS / 2);
  const ColumnRange range(w, split, y.splits);
  const auto fetch_inputs = [&](Slab& slab, int column) {
    UNROLLED_FOR (int token = threadIdx.x / 8, round = 0; round < TOKENS / 32; token += 32, round++) {
      if (first_token + token >= y.tokens) break;  // whatever the slab holds there reaches no result that is written
      const bf16* from = arguments.x + u64(first_token + token) * arguments.x_stride + column;
      copy_16_async(&slab.inputs[token][threadIdx.x % 8 * 8], from + threadIdx.x % 8 * 8);
    }
  };

  Codes codes;
  codes.fetch(w, first_row, range.begin);
  wait_for_previous_kernel();
  let_next_kernel_start();
  fetch_inputs(shared.slabs[0], range.begin);

  float sums[2][WARP_TOKEN_TILES][8] = {};
  for (int column = range.begin, buffer = 0; column < range.end; column += SLAB_COLUMNS, buffer ^= 1) {
    Slab& slab = shared.slabs[buffer];
    codes.unpack(slab);
    wait_for_async_copies();
    __syncthreads();  // this slab is whole, and every warp has left the other one
    if (column + SLAB_COLUMNS < range.end) {
      codes.fetch(w, first_row, column + SLAB_COLUMNS);
      fetch_inputs(shared.slabs[buffer ^ 1], column + SLAB_COLUMNS);
    }
    UNROLLED_FOR (int k = 0; k < SLAB_COLUMNS; k += 16) {
      const uint4 top = wmma_load_weights(&slab.weights[warp_row][k]);
      const uint4 bottom = wmma_load_weights(&slab.weights[warp_row + 16][k]);
      UNROLLED_FOR (int n = 0; n < WARP_TOKEN_TILES; n++) {
        const uint4 inputs = wmma_load_inputs(&slab.inputs[warp_token + 16 * n][k]);
        wmma(sums[0][n], top, inputs);
        wmma(sums[1][n], bottom, inputs);
      }
    }
  }

  __syncthreads();  // the sums overlay the slabs
  UNROLLED_FOR (int m = 0; m < 2; m++) {
    UNROLLED_FOR (int n = 0; n < WARP_TOKEN_TILES; n++) {
      wmma_store_by_token(&shared.sums[warp_token + 16 * n][warp_row + 16 * m], sums[m][n]);
    }
  }
  __syncthreads();
  write_tile(shared, w, y, first_row, first_token, split);
}
