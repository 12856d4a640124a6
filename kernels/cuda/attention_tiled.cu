// Causal attention for runs of tokens, over the same pages as decode, on any supported card.
//
// Given:  the cache's shape; KEYS.
// Work:   a block takes one tile of queries, 16 rows to a warp, and walks its keys KEYS at a time. The next keys and
//         values arrive in shared memory while these are used; an FP8 cache is widened on the way. Two warps that
//         share rows each score their own columns, and add up.
#include "prefill.cuh"

constexpr int THREADS = 256;
constexpr int PAGE_THREADS = THREADS / (KEYS / PAGE_TOKENS), ROUND_BYTES = 16 * PAGE_THREADS;

struct Stage {
  u8 keys_and_values[2][KEYS / PAGE_TOKENS * WIDE_PAGE_BYTES];
};

struct Shared {
  Stage stages[2];
  float part_scores[COLUMN_PARTS == 1 ? 1 : KEYS / 2][THREADS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && PAGE_BYTES % ROUND_BYTES == 0);

INLINE void fetch(Stage& stage, const Layer& layer, const Tile& tile, int key_tile) {
  const int page = threadIdx.x / PAGE_THREADS;
  const u8* from = tile.keys(layer, key_tile, page);
  UNROLLED_FOR (int round = 0; round < 2 * PAGE_BYTES / ROUND_BYTES; round++) {
    const int offset = round * ROUND_BYTES % PAGE_BYTES + threadIdx.x % PAGE_THREADS * 16;
    const int side = round * ROUND_BYTES / PAGE_BYTES;
    u8* to = stage.keys_and_values[side] + page * WIDE_PAGE_BYTES;
    if constexpr (FP8_KV) {
      const int token = offset / 16 / (4 * ROW_ATOMS), chunk = offset / 16 % (4 * ROW_ATOMS);
      const uint4 codes = *(const uint4*)(from + side * PAGE_BYTES + chunk_offset<ROW_ATOMS>(token, chunk));
      UNROLLED_FOR (int i = 0; i < 2; i++)
        *(uint4*)(to + chunk_offset<BF16_ATOMS>(token, 2 * chunk + i)) = cached_run(codes, i);
    } else {
      copy_16_async(to + offset, from + side * PAGE_BYTES + offset);
    }
  }
}

KERNEL(THREADS) attention_tiled(PrefillArguments arguments) {
  extern __shared__ __align__(128) u8 dynamic_shared[];
  auto& [stages, part_scores] = *(Shared*)dynamic_shared;
  const Layer& layer = arguments.layer;
  const int lane = lane_index(), row = lane_row(), first_atom = warp_column() / 32;
  const Tile tile(layer, arguments.entries, blockIdx.x);
  wait_for_previous_kernel();
  let_next_kernel_start();
  fetch(stages[0], layer, tile, 0);

  u32 q[PART_COLUMNS / 4];
  UNROLLED_FOR (int i = 0; i < PART_COLUMNS / 4; i++)
    q[i] = *(const u32*)(tile.query(layer, row + i % 2 * 8) + warp_column() + i / 2 * 8 + lane % 4 * 2);

  Softmax softmax;
  for (int key_tile = 0; key_tile < tile.key_tiles; key_tile++) {
    wait_for_async_copies();
    __syncthreads();  // this stage is in, and every warp has left the other one
    if (key_tile + 1 < tile.key_tiles) fetch(stages[(key_tile + 1) % 2], layer, tile, key_tile + 1);
    const u8* keys = stages[key_tile % 2].keys_and_values[0] + first_atom * ATOM_BYTES;
    const u8* values = stages[key_tile % 2].keys_and_values[1] + first_atom * ATOM_BYTES;

    float scores[KEYS / 2] = {};
    UNROLLED_FOR (int atom = 0; atom < PART_COLUMNS / 32; atom++) {
      UNROLLED_FOR (int n = 0; n < KEYS / 8; n++) {
        const uint4 k = load_matrices(keys + (n * BF16_ATOMS + atom) * ATOM_BYTES + atom_offset(lane % 8, lane / 8));
        const u32* a = q + 8 * atom;
        mma(scores + 4 * n, a[0], a[1], a[2], a[3], k.x, k.y);
        mma(scores + 4 * n, a[4], a[5], a[6], a[7], k.z, k.w);
      }
    }
    if constexpr (COLUMN_PARTS > 1) {
      UNROLLED_FOR (int i = 0; i < KEYS / 2; i++) part_scores[i][threadIdx.x] = scores[i];
      __syncthreads();
      UNROLLED_FOR (int i = 0; i < KEYS / 2; i++) scores[i] += part_scores[i][threadIdx.x ^ 128];
    }
    softmax.weigh(scores, layer, tile, row, key_tile);
    softmax.shrink_sums();
    u32 weights[KEYS / 4];
    to_fragments(scores, weights);
    UNROLLED_FOR (int page = 0; page < KEYS / PAGE_TOKENS; page++) {
      UNROLLED_FOR (int chunk = 0; chunk < PART_COLUMNS / 8; chunk += 2) {
        const int offset = chunk_offset<BF16_ATOMS>(lane % 16, chunk % 4 + lane / 16) + chunk / 4 * ATOM_BYTES;
        const uint4 v = load_matrices_transposed(values + page * WIDE_PAGE_BYTES + offset);
        const u32* a = weights + 4 * page;
        mma(softmax.sums + 4 * chunk, a[0], a[1], a[2], a[3], v.x, v.y);
        mma(softmax.sums + 4 * chunk + 4, a[0], a[1], a[2], a[3], v.z, v.w);
      }
    }
  }
  softmax.write(layer, tile, row);
}
