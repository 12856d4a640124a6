// Causal attention for runs of tokens on Hopper.
//
// Given:  the cache's shape; KEYS; STAGES; QUERY_BUFFERS, 2 if there is room to fetch the next tile's early.
// Work:   resident blocks walk over tiles of queries, 64 rows to each of two warpgroups, and over each tile's keys
//         KEYS at a time. A third warpgroup brings keys and values, running ahead across tiles: a bf16 cache by bulk
//         copies, an FP8 one through registers, where it is widened. The exponentials cost half as much as the
//         products, so they are hidden twice over: a warpgroup computes them while its product with the previous
//         values runs, and the two take turns at the tensor cores. If they share rows, both compute the scores.
#include "hopper.cuh"
#include "prefill.cuh"

constexpr int THREADS = 384;
constexpr int FIRST_LOADER = 8;
constexpr int SIDE_WARPS = FP8_KV ? 2 : 1;  // that load keys; as many more load values
constexpr int LOADER_REGISTERS = FP8_KV ? 72 : 40;
constexpr int TILE_PAGES = KEYS / PAGE_TOKENS;
constexpr int GROUP_BYTES = BF16_ATOMS * ATOM_BYTES;  // of eight rows

using Cursor = RingCursor<STAGES>;

struct Shared {
  u8 queries[QUERY_BUFFERS][TILE_ROWS / 64][8 * GROUP_BYTES];
  u8 rings[2][STAGES][TILE_PAGES * WIDE_PAGE_BYTES];  // [keys or values]
  Barrier full[2][STAGES], empty[2][STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// This block's work in round `round`. Items come longest first, so dealing them back and forth evens the load.
INLINE int work_index(int round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

// Fills a slot of one side's ring, once `cursor` finds it empty. Lane `i` of the warp knows where page `i` is.
INLINE void copy_pages(Shared& shared, int side, const Cursor& cursor, const u8* my_page) {
  const int page = lane_index();
  Barrier& full = shared.full[side][cursor.slot];
  cursor.wait_until_empty(shared.empty[side]);
  if (page == 0) full.arrive_expecting(TILE_PAGES * PAGE_BYTES);
  __syncwarp();
  if (page < TILE_PAGES) copy_bulk(shared.rings[side][cursor.slot] + page * PAGE_BYTES, my_page, PAGE_BYTES, full);
}

// The same for this warp's share of an FP8 slot. The warp reads an atom at a time, which widens into two.
INLINE void widen_pages(Shared& shared, int side, const Cursor& cursor, const u8* my_page) {
  constexpr int PAGE_ATOMS = PAGE_BYTES / ATOM_BYTES, IN_FLIGHT = 8;
  constexpr int WARP_ATOMS = TILE_PAGES * PAGE_ATOMS / SIDE_WARPS;
  const int row = lane_index() % 8, chunk = lane_index() / 8;
  UNROLLED_FOR (int done = 0; done < WARP_ATOMS; done += IN_FLIGHT) {
    const int share = warp_index() % SIDE_WARPS * WARP_ATOMS, first = share + done;
    uint4 codes[IN_FLIGHT];
    UNROLLED_FOR (int i = 0; i < IN_FLIGHT; i++) {
      const u8* page = (const u8*)__shfl_sync(ALL_LANES, u64(my_page), share / PAGE_ATOMS + (done + i) / PAGE_ATOMS);
      codes[i] = __ldcg((const uint4*)(page + (done + i) % PAGE_ATOMS * ATOM_BYTES + atom_offset(row, chunk)));
    }
    if (done == 0) cursor.wait_until_empty(shared.empty[side]);
    u8* to = shared.rings[side][cursor.slot] + (2 * first + chunk / 2) * ATOM_BYTES;
    UNROLLED_FOR (int i = 0; i < IN_FLIGHT; i++) {
      UNROLLED_FOR (int run = 0; run < 2; run++)
        *(uint4*)(to + 2 * i * ATOM_BYTES + atom_offset(row, chunk % 2 * 2 + run)) = cached_run(codes[i], run);
    }
  }
  publish_to_tensor_cores();
  __syncwarp();
  if (lane_index() == 0) shared.full[side][cursor.slot].arrive();
}

INLINE void load_pages(Shared& shared, const Layer& layer, const TileEntry* entries, int items, int side) {
  Cursor cursor;
  for (int round = 0; work_index(round) < items; round++) {
    const Tile tile(layer, entries, work_index(round));
    for (int key_tile = 0; key_tile < tile.key_tiles; key_tile++, cursor.advance()) {
      const u8* my_page = tile.keys(layer, key_tile, lane_index()) + side * PAGE_BYTES;
      if constexpr (FP8_KV) widen_pages(shared, side, cursor, my_page);
      else copy_pages(shared, side, cursor, my_page);
    }
  }
}

// The 64 rows of queries that a warpgroup reads, and may share with the other.
struct Queries {
  static constexpr int CHUNKS = HEAD_SIZE / 8, READERS = 128 * COLUMN_PARTS;
  Shared& shared;
  int half;  // of the tile

  INLINE u8* of_round(int round) const { return shared.queries[round % QUERY_BUFFERS][half]; }
  INLINE void sync_readers() const { sync_threads(1 + half, READERS); }

  INLINE void fetch(int round, const Layer& layer, const Tile& tile) const {
    UNROLLED_FOR (int first = 0; first < 64 * CHUNKS; first += READERS) {
      const int index = first + threadIdx.x % READERS, row = index / CHUNKS, chunk = index % CHUNKS;
      const bf16* from = tile.query(layer, 64 * half + row) + 8 * chunk;
      copy_16_async(of_round(round) + chunk_offset<BF16_ATOMS>(row, chunk), from);
    }
  }
};

// A warpgroup's end of the two rings.
struct Consumer {
  Shared& shared;
  Cursor cursors[2];

  INLINE void start_scores(float (&scores)[KEYS / 2], const u8* queries) {
    cursors[0].wait_until_full(shared.full[0]);
    const Operand q = Operand::at<64>(queries, GROUP_BYTES),
                  k = Operand::at<64>(shared.rings[0][cursors[0].slot], GROUP_BYTES);
    wgmma_begin();
    UNROLLED_FOR (int slice = 0; slice < HEAD_SIZE / 16; slice++) {
      const int offset = slice / 2 * ATOM_BYTES + slice % 2 * 32;
      wgmma(scores, q + offset, k + offset, slice > 0);
    }
    wgmma_commit();
  }

  INLINE void start_sums(Softmax& softmax, const u32 (&weights)[KEYS / 4]) {
    softmax.shrink_sums();
    cursors[1].wait_until_full(shared.full[1]);
    const u8* values = shared.rings[1][cursors[1].slot] + warp_column() / 32 * ATOM_BYTES;
    const Operand v = Operand::at<64>(values, GROUP_BYTES, ATOM_BYTES);
    pin(softmax.sums);
    wgmma_begin();
    UNROLLED_FOR (int page = 0; page < TILE_PAGES; page++)
      wgmma<1>(softmax.sums, weights + 4 * page, v + page * WIDE_PAGE_BYTES);
    wgmma_commit();
  }

  // Waits for the product that fills `results`, and frees the keys (side 0) or values (side 1) that it read.
  template <int STILL_RUNNING, int COUNT> INLINE void finish(float (&results)[COUNT], int side) {
    wgmma_wait<STILL_RUNNING>();
    pin(results);
    if (lane_index() == 0) shared.empty[side][cursors[side].slot].arrive();
    cursors[side].advance();
  }
};

INLINE void attend(Shared& shared, const Layer& layer, const TileEntry* entries, int items) {
  const int group = warp_index() / 4, row = lane_row();
  const auto await_turn = [&] { sync_threads(3 + group, 256); };
  const auto pass_turn = [&] { signal_threads(4 - group, 256); };
  Consumer consumer{shared};
  Tile next(layer, entries, work_index(0));
  const Queries buffers{shared, group / COLUMN_PARTS};
  buffers.fetch(0, layer, next);
  if (group == 1) pass_turn();

  for (int round = 0; work_index(round) < items; round++) {
    const Tile tile = next;
    const u8* queries = buffers.of_round(round);
    const bool more = work_index(round + 1) < items;
    wait_for_async_copies();
    publish_to_tensor_cores();
    buffers.sync_readers();

    Softmax softmax;
    float scores[KEYS / 2];
    u32 weights[KEYS / 4];
    consumer.start_scores(scores, queries);
    next = Tile(layer, entries, min(work_index(round + 1), items - 1));
    consumer.finish<0>(scores, 0);
    softmax.weigh(scores, layer, tile, row, 0);
    to_fragments(scores, weights);
    if (QUERY_BUFFERS == 2 && more) buffers.fetch(round + 1, layer, next);
#pragma unroll 1
    for (int key_tile = 1; key_tile < tile.key_tiles; key_tile++) {
      await_turn();
      consumer.start_scores(scores, queries);
      consumer.start_sums(softmax, weights);
      pass_turn();
      consumer.finish<1>(scores, 0);
      softmax.weigh(scores, layer, tile, row, key_tile);
      consumer.finish<0>(softmax.sums, 1);
      to_fragments(scores, weights);
    }
    if (QUERY_BUFFERS == 1 && more) {
      buffers.sync_readers();  // every warp has its last scores
      buffers.fetch(round + 1, layer, next);
    }
    consumer.start_sums(softmax, weights);
    consumer.finish<0>(softmax.sums, 1);
    softmax.write(layer, tile, row);
  }
  if (group == 0) await_turn();  // takes the last signal, so that no barrier is left half full
}

// The grid has at most `items` blocks.
KERNEL(THREADS, 1) attention_wgmma(PrefillArguments arguments) {
  const auto& [layer, entries, items] = arguments;
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  Shared& shared = *(Shared*)dynamic_shared;
  if (threadIdx.x < 2 * STAGES) {
    shared.full[threadIdx.x % 2][threadIdx.x / 2].init(SIDE_WARPS);
    shared.empty[threadIdx.x % 2][threadIdx.x / 2].init(8);
    publish_barriers();
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int loader = warp_index() - FIRST_LOADER;
  if (loader >= 0) {
    give_up_registers<LOADER_REGISTERS>();
    if (loader < 2 * SIDE_WARPS) load_pages(shared, layer, entries, items, loader / SIDE_WARPS);
  } else {
    take_registers<LOADER_REGISTERS>();
    attend(shared, layer, entries, items);
  }
}
