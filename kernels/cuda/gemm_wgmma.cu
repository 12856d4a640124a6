// Y = X W' for many tokens on Hopper: bulk copies fill a ring in shared memory, and wgmma empties it.
//
// Given:  the matrix's format; OUTPUT and ACTIVATION; PANELS and TOKENS of the tile; STAGES and STAGE_COLUMNS of
//         the ring; THREADS; CLUSTER; ROUTED; WIDTH_STEP, by which an expert's tile narrows to its tokens; FP8_INPUT,
//         whether X is e4m3 with a scale for each token and group of W; SCALES_SUMS, whether a stage's weights are
//         multiplied exactly, and their scale applied to the sums.
// Work:   resident blocks walk over tiles of PANELS panels by TOKENS tokens by one split of K. Weights are on
//         wgmma's M side, a panel to a warpgroup: straight from shared memory if they have the inputs' type, else
//         unpacked in registers. One warp loads weights, starting while the previous kernel still runs, and another
//         loads inputs. The blocks of a cluster take neighbouring rows and load their common inputs once.
//         Where tiles do not divide the rows, the last overlaps the one before it, and writes the same values.
// Bytes:  a 128 x 256 tile does 85 FLOP per byte that it takes from L2, too few to keep up; 128 with a cluster.
// Sums:   f32, except that the FP8 tensor cores keep fewer bits. That adds about 0.1% at 14,336 columns, where
//         rounding the inputs to e4m3 adds about 3%.
// Order:  each sum runs over K in order whatever the tile, so only through SCALES_SUMS can a token's result depend
//         on the others.
#include "gemm.cuh"
#include "hopper.cuh"

// Where the sums need more registers than a thread is born with, a whole warpgroup loads, and lends its own.
constexpr bool LENDS_REGISTERS = THREADS % 128 == 0;
constexpr int KEPT_REGISTERS = PANELS == 2 ? 40 : 32;
constexpr int WEIGHT_WARP = 4 * PANELS, INPUT_WARP = WEIGHT_WARP + 1;
constexpr int TILE_ROWS = PANELS * PANEL_ROWS;
constexpr bool UNPACKS = FORMAT != Bf16 && !FP8_INPUT;
constexpr bool SCALES_STAGES = FP8_INPUT && GROUP > 0;  // a stage is then a group
constexpr int BOX_COLUMNS = FP8_INPUT ? 128 : 64;       // 128 bytes of each token
// What one block loads at a time. The halves overlap if they would not be whole groups of eight.
constexpr int BOX_TOKENS = ceil_div(WIDTH_STEP, 8 * CLUSTER) * 8;
constexpr int BOX_BYTES = TOKENS * 128;
constexpr int BOXES = STAGE_COLUMNS / BOX_COLUMNS;
constexpr int PANEL_BYTES = STAGE_COLUMNS / STEP_COLUMNS * PANEL_STEP_BYTES;
constexpr int STAGE_GROUPS = GROUP > 0 ? ceil_div(STAGE_COLUMNS, GROUP_COLUMNS) : 0;
constexpr int SCALE_BYTES = STAGE_GROUPS * PANEL_ROWS * sizeof(Scale);
constexpr int SLICES = 4 * BOXES;                               // wgmma instructions in a stage
constexpr int LEAST_WIDTH = WIDTH_STEP < TOKENS ? 64 : TOKENS;  // unpacking takes as long as narrower products
// Tiles that unpack are no faster than the bus, so they gain nothing from a head start.
constexpr bool PACES = UNPACKS && (TOKENS <= 96 || PANELS > 2);
constexpr int EARLY_BYTES_PER_CYCLE = 12;  // an SM's share of the bus is about 17
static_assert(WIDTH_STEP % 8 == 0 && STAGE_COLUMNS % BOX_COLUMNS == 0 && STAGE_COLUMNS % STEP_COLUMNS == 0);
static_assert(!SCALES_STAGES || WIDTH_STEP == TOKENS);

struct Stage {
  u8 inputs[BOXES][BOX_BYTES];
  u8 panels[PANELS][PANEL_BYTES];
};

struct Shared {
  Stage stages[STAGES];
  uint4 outgoing[PANELS][32][8];  // per warpgroup: 32 tokens of a panel in bf16
  float2 token_scales[STAGES][SCALES_STAGES ? TOKENS / 2 : 2];
  alignas(16) ScalePair scales[GROUP > 0 ? STAGES : 1][PANELS][larger(STAGE_GROUPS, 1)][32];
  Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Cursor = RingCursor<STAGES>;
using Fragments = u32[2][SLICES / 2][4];  // of each half of a stage

struct Tile {
  int first_row, expert_row;  // the weights are at their sum
  int first_token, end_token, split;
  ColumnRange columns;

  INLINE int width() const {
    return LEAST_WIDTH == TOKENS ? TOKENS
                                 : max(ceil_div(end_token - first_token, WIDTH_STEP) * WIDTH_STEP, LEAST_WIDTH);
  }
};

// Calls `work` on this block's tiles. Tokens vary fastest, so that a panel is read from memory once.
template <class Work> INLINE void for_each_tile(const Matrix& w, const Product& y, Work work) {
  const int token_tiles = ceil_div(y.tokens, TOKENS), row_tiles = ceil_div(w.rows, TILE_ROWS * CLUSTER);
  if constexpr (ROUTED) {
    // Each entry of the list is fetched a tile ahead.
    const int first = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER, end = y.tiles->tiles * row_tiles;
    ExpertTile next = y.tiles[first < end ? first / row_tiles : 0];
    for (int index = first; index < end; index += stride) {
      const ExpertTile entry = next;
      next = y.tiles[min(index + stride, end - 1) / row_tiles];
      const int row_tile = index % row_tiles * CLUSTER + blockIdx.x % CLUSTER;
      work(Tile{row_tile * TILE_ROWS, entry.expert * w.rows, entry.first_row, entry.end_row, 0, ColumnRange(w, 0, 1)});
    }
  } else {
    for (int index = blockIdx.x / CLUSTER; index < token_tiles * row_tiles * y.splits; index += gridDim.x / CLUSTER) {
      const int row_tile = index / token_tiles % row_tiles * CLUSTER + blockIdx.x % CLUSTER;
      const int split = index / (token_tiles * row_tiles);
      work(Tile{min(row_tile * TILE_ROWS, w.rows - TILE_ROWS), 0, index % token_tiles * TOKENS, y.tokens, split,
                ColumnRange(w, split, y.splits)});
    }
  }
}

// Calls `fill` on each of a tile's stages, once its slot in the ring is free. A lone warp issues an instruction every
// eight cycles or so, and sets the pace of a narrow tile unless `fill` is short.
template <class Fill> INLINE void produce(Shared& shared, Cursor& cursor, const Tile& tile, int bytes, Fill fill) {
#pragma unroll 1
  for (int column = tile.columns.begin; column < tile.columns.end; column += STAGE_COLUMNS, cursor.advance()) {
    cursor.wait_until_empty(shared.empty);
    shared.full[cursor.slot].arrive_expecting(bytes);
    fill(column, cursor.slot);
  }
}

// Until the first inputs are in, the weights leave the bus some room. With its queues full, each load of the kernel
// before this one would take microseconds.
INLINE void pace(Shared& shared) {
  const u32 start = clock();
  while (!shared.full[0].has_ended(0) && u32(clock()) - start < PANELS * PANEL_BYTES / EARLY_BYTES_PER_CYCLE) {
  }
}

INLINE void load_weights(Shared& shared, const Matrix& w, const Product& y) {
  const u64 policy = (ROUTED ? TOKENS <= 64 : y.tokens <= TOKENS) ? read_once_policy() : usual_policy();
  const u32 panel_bytes = w.columns / STEP_COLUMNS * PANEL_STEP_BYTES;
  const u32 panel_scales = w.columns / GROUP_COLUMNS * PANEL_ROWS;
  Cursor cursor;
  bool is_early = PACES;
  for_each_tile(w, y, [&](const Tile& tile) {
    const u8* codes = w.chunk(tile.expert_row + tile.first_row, tile.columns.begin / STEP_COLUMNS * 4);
    const Scale* first_scales = w.group_scale(tile.expert_row + tile.first_row, 0);
    produce(shared, cursor, tile, PANELS * (PANEL_BYTES + SCALE_BYTES), [&](u32 column, int slot) {
      const Scale* scales = first_scales + column / GROUP_COLUMNS * PANEL_ROWS;
      Barrier& full = shared.full[slot];
      UNROLLED_FOR (int panel = 0; panel < PANELS; panel++) {
        copy_bulk(shared.stages[slot].panels[panel], codes + panel * panel_bytes, PANEL_BYTES, full, policy);
        if (GROUP > 0) copy_bulk(shared.scales[slot][panel], scales + panel * panel_scales, SCALE_BYTES, full);
      }
      codes += PANEL_BYTES;
      if (is_early) pace(shared), is_early = slot + 2 < STAGES;
    });
  });
}

INLINE void load_inputs(Shared& shared, const Matrix& w, const TensorMap& x, const float* token_scales,
                        const Product& y) {
  prefetch_tensor_map(x);
  wait_for_previous_kernel();
  const int my_tokens = blockIdx.x % CLUSTER * (WIDTH_STEP - BOX_TOKENS),
            scale_stride = ceil_div(y.tokens, TOKENS) * TOKENS;
  Cursor cursor;
  for_each_tile(w, y, [&](const Tile& tile) {
    const int width = tile.width(), loaded_tokens = width / WIDTH_STEP * CLUSTER * BOX_TOKENS;
    produce(shared, cursor, tile, BOXES * 128 * loaded_tokens + SCALES_STAGES * 4 * TOKENS, [&](u32 column, int slot) {
      const float* scales = token_scales + column / STAGE_COLUMNS * scale_stride + tile.first_token;
      if (SCALES_STAGES) copy_bulk(shared.token_scales[slot], scales, 4 * TOKENS, shared.full[slot]);
      for (int done = 0; done < width; done += WIDTH_STEP) {
        UNROLLED_FOR (int box = 0; box < BOXES; box++) {
          u8* to = shared.stages[slot].inputs[box] + (done + my_tokens) * 128;
          copy_box<CLUSTER>(to, x, column + box * BOX_COLUMNS, tile.first_token + done + my_tokens, shared.full[slot]);
        }
      }
    });
  });
}

// Tells every block that writes into this one's ring that this warp is done with a slot.
INLINE void release(Shared& shared, int slot) {
  if (lane_index() >= CLUSTER || slot < 0) return;
  if (CLUSTER == 1) shared.empty[slot].arrive();
  else shared.empty[slot].arrive_in_block(lane_index());
}

INLINE Operand input_slice(const Stage& stage, int slice) {
  return Operand::at<128>(stage.inputs, 1024) + (slice / 4 * BOX_BYTES + slice % 4 * 32);
}

// Starts a stage's products on weights that need no unpacking, for the tile's tokens from FIRST on.
template <int FIRST = 0, class Sums> INLINE void start_direct(Sums& sums, const Stage& stage, int panel) {
  wgmma_begin();
  UNROLLED_FOR (int slice = 0; slice < SLICES; slice++) {
    const Operand weights =
        Operand::at<64>(stage.panels[panel], ATOM_BYTES) + (slice / 2 * PANEL_STEP_BYTES + slice % 2 * 32);
    const Operand inputs = input_slice(stage, slice) + FIRST * 128;
    if constexpr (FP8_INPUT) wgmma_fp8(sums, weights, inputs, !SCALES_STAGES || slice > 0);
    else wgmma(sums, weights, inputs);
  }
  wgmma_commit();
}

// Adds a stage's products under their scales, and frees it. The other warpgroup has the tensor cores meanwhile.
// The registers hold the products of 192 tokens beside their sums, so a wider tile takes two turns. If the first were
// the longer, the compiler would spill registers, and the tile would take up to twice as long.
template <int FIRST = 0, class Sums> INLINE void multiply_scaled(Sums& sums, Shared& shared, int slot, int panel) {
  constexpr int END = FIRST > 0 || TOKENS <= 192 ? TOKENS : TOKENS < 256 ? 96 : 128;
  float products[(END - FIRST) / 2];
  start_direct<FIRST>(products, shared.stages[slot], panel);
  const float2 of_rows = *(const float2*)&shared.scales[slot][panel][0][threadIdx.x % 128 / 4];
  wgmma_wait<0>();
  pin(products);
  UNROLLED_FOR (int i = FIRST / 2; i < END / 2; i++) {
    const float2 of_tokens = shared.token_scales[slot][i / 4 * 4 + lane_index() % 4];
    const float scaled = products[i - FIRST / 2] * (i % 2 ? of_tokens.y : of_tokens.x);
    sums[i] = fmaf(scaled, i / 2 % 2 ? of_rows.y : of_rows.x, sums[i]);
  }
  if constexpr (END < TOKENS) return pin(sums), multiply_scaled<END>(sums, shared, slot, panel);
  __syncwarp();
  release(shared, slot);
}

// Starts a stage's products, and frees the stage before it.
template <class Sums> INLINE void multiply_direct(Sums& sums, Shared& shared, int slot, int previous_slot, int panel) {
  start_direct(sums, shared.stages[slot], panel);
  wgmma_wait<1>();
  release(shared, previous_slot);
}

// Where a lane finds its packed weights in any stage.
struct Reader {
  int codes[2];  // of a step's first two chunks, and of the others
  int scales;

  INLINE Reader() {
    const int lane = lane_index(), panel = threadIdx.x / 128, warp = threadIdx.x / 32 % 4;
    const int atom = panel * PANEL_BYTES + (2 * warp + lane / 8 % 2) * ATOM_BYTES;
    UNROLLED_FOR (int i = 0; i < 2; i++) codes[i] = kept(atom + atom_offset(lane % 8, 2 * i + lane / 16));
    scales = kept(panel * STAGE_GROUPS * 32 + 8 * warp + lane / 4);
  }
};

// The unpackers for a lane's two rows, as the chunks of a stage come in order.
struct RowScales {
  ChunkScale stored[2], of_lane[2];

  INLINE void move_to(int chunk, const ScalePair* groups) {
    if (GROUP == 0 || !FACTORS && chunk * CHUNK_COLUMNS % GROUP_COLUMNS != 0) return;
    const ScalePair& pair = groups[chunk * CHUNK_COLUMNS / GROUP_COLUMNS * 32];
    stored[0] = {pair.top, chunk % 4}, stored[1] = {pair.bottom, chunk % 4};
    if (chunk % 4 == 0) of_lane[0] = {pair.top, lane_index() % 4}, of_lane[1] = {pair.bottom, lane_index() % 4};
  }

  INLINE Unpacker unpacker(int chunk, int row) const {
    Unpacker unpacker(stored[row]);
#if FACTORS
    // These take long to decode, so each lane of a quad does those of one chunk of the step.
    if (FACTORS == Steps) unpacker.take_from(Unpacker(of_lane[row]), chunk % 4);
#endif
    return unpacker;
  }
};

INLINE void unpack_half(Fragments& fragments, Shared& shared, int slot, int half, Reader reader, RowScales& scales) {
  constexpr int HALF_CHUNKS = STAGE_COLUMNS / CHUNK_COLUMNS / 2;
  UNROLLED_FOR (int first = half * HALF_CHUNKS; first < (half + 1) * HALF_CHUNKS; first += 2) {
    const u8* step = shared.stages[slot].panels[0] + first / 4 * PANEL_STEP_BYTES;
    const uint4 words = load_matrices(step + reader.codes[first % 4 / 2]);
    UNROLLED_FOR (int chunk = first; chunk < first + 2; chunk++) {
      scales.move_to(chunk, shared.scales[slot][0][0] + reader.scales);
      const Unpacker rows[2] = {scales.unpacker(chunk, 0), scales.unpacker(chunk, 1)};
      UNROLLED_FOR (int i = 0; i < 2 * PAIRS; i++) {
        const int run = chunk % HALF_CHUNKS * PAIRS + i / 2, row = i % 2;
        fragments[half][run / 2][run % 2 * 2 + row] =
            rows[row].pair<!SCALES_SUMS>(word(words, chunk % 2 * 2 + row), i / 2, lane_index() % 4);
      }
    }
  }
}

// The same for packed weights. Half a stage is unpacked while the products of the half before it run.
template <int COUNT> INLINE void multiply_unpacked(float (&sums)[COUNT], Shared& shared, int slot, int previous_slot,
                                                   Reader reader, Fragments& fragments) {
  RowScales scales;
  UNROLLED_FOR (int half = 0; half < 2; half++) {
    unpack_half(fragments, shared, slot, half, reader, scales);
    wgmma_begin();
    UNROLLED_FOR (int s = 0; s < SLICES / 2; s++) {
      const int slice = half * SLICES / 2 + s;
      wgmma(sums, fragments[half][s], input_slice(shared.stages[slot], slice), !SCALES_SUMS || slice > 0);
    }
    wgmma_commit();
    if (SCALES_SUMS) continue;
    wgmma_wait<1>();
    if (half == 0) release(shared, previous_slot);
  }
}

// Adds a stage's exact products under their scale, and frees it. That saves a multiplication for each pair of weights.
template <int COUNT> INLINE void multiply_exactly(float (&sums)[COUNT], Shared& shared, int slot, Reader reader) {
  float products[COUNT];
  Fragments fragments;
  multiply_unpacked(products, shared, slot, -1, reader, fragments);
  const ScalePair& stored = shared.scales[slot][0][0][reader.scales];
  const float scales[2] = {Unpacker({stored.top, 0}).scale, Unpacker({stored.bottom, 0}).scale};
  wgmma_wait<0>();
  pin(products);
  __syncwarp();
  release(shared, slot);
  UNROLLED_FOR (int i = 0; i < COUNT; i++) sums[i] = fmaf(products[i], scales[i / 2 % 2], sums[i]);
}

// Eight lanes hold eight consecutive rows of a token: a whole sector.
template <int COUNT> INLINE void write_f32(const float (&sums)[COUNT], const Product& y, const Tile& tile, int row) {
  const int first_token = tile.first_token + lane_index() % 4 * 2;
  float* corner = (float*)y.values + u64(tile.split * y.tokens + first_token) * y.stride + row;
  UNROLLED_FOR (int i = 0; i < COUNT; i++) {
    const int token = i / 4 * 8 + i % 2;
    if (first_token + token < y.tokens) corner[token * y.stride + i / 2 % 2 * 8] = sums[i];
  }
}

// Turns 32 tokens at a time through shared memory, so that each token's part of the panel goes out in one piece.
template <int COUNT>
INLINE void write_bf16(const float (&sums)[COUNT], Shared& shared, const Product& y, const Tile& tile, int panel) {
  constexpr int HALVES = OUTPUT == ToGated ? 1 : 2, RUNS = 4 * HALVES;
  const int lane = lane_index(), warp = warp_index() % 4;
  bf16* corner = (bf16*)y.values + u64(tile.split * y.tokens + tile.first_token) * y.stride +
                 (tile.first_row + panel * PANEL_ROWS) * HALVES / 2;
  UNROLLED_FOR (int first = 0; first < 2 * COUNT; first += 32) {
    UNROLLED_FOR (int half = 0; half < HALVES; half++) {
      u32 pairs[4] = {};
      UNROLLED_FOR (int n = 0; n < 4; n++) {
        if (first + 8 * n >= 2 * COUNT) break;
        const float* c = &sums[first / 2 + 4 * n + 2 * half];
        pairs[n] = OUTPUT == ToGated ? to_bf16x2(gated<ACTIVATION>(c[0], c[2]), gated<ACTIVATION>(c[1], c[3]))
                                     : to_bf16x2(c[0], c[1]);
      }
      store_matrices_transposed(&shared.outgoing[panel][lane][(warp * HALVES + half) ^ lane % 8], pairs);
    }
    sync_threads(1 + panel, 128);
    UNROLLED_FOR (int round = 0; round < HALVES; round++) {
      const int index = threadIdx.x % 128 + 128 * round, token = index / RUNS, run = index % RUNS;
      if (first + token >= 2 * COUNT || tile.first_token + first + token >= tile.end_token) continue;
      *(uint4*)(corner + (first + token) * y.stride + 8 * run) = shared.outgoing[panel][token][run ^ token % 8];
    }
    sync_threads(1 + panel, 128);
  }
}

template <int WIDTH = TOKENS> INLINE void consume(Shared& shared, Cursor& cursor, Reader reader, const Tile& tile,
                                                  const Matrix& w, const float* token_scales, const Product& y) {
  if constexpr (WIDTH > LEAST_WIDTH) {
    if (tile.width() < WIDTH) return consume<WIDTH - WIDTH_STEP>(shared, cursor, reader, tile, w, token_scales, y);
  }
  const int panel = warp_index() / 4, row = tile.expert_row + tile.first_row + warp_index() * 16 + lane_index() / 4;
  const float scales[2] = {w.row_scale(row), w.row_scale(row + 8)};
  const float biases[2] = {tile.split ? 0.0f : w.row_bias(row), tile.split ? 0.0f : w.row_bias(row + 8)};
  float sums[WIDTH / 2] = {};
  Fragments fragments;
  int previous_slot = -1;
  pin(sums);
#pragma unroll 1
  for (int column = tile.columns.begin; column < tile.columns.end; column += STAGE_COLUMNS, cursor.advance()) {
    cursor.wait_until_full(shared.full);
    if constexpr (SCALES_SUMS) multiply_exactly(sums, shared, cursor.slot, reader);
    else if constexpr (UNPACKS) multiply_unpacked(sums, shared, cursor.slot, previous_slot, reader, fragments);
    else if constexpr (SCALES_STAGES) multiply_scaled(sums, shared, cursor.slot, panel);
    else multiply_direct(sums, shared, cursor.slot, previous_slot, panel);
    if (!SCALES_STAGES && !SCALES_SUMS) previous_slot = cursor.slot;
  }
  wgmma_wait<0>();
  pin(sums);
  release(shared, previous_slot);

  UNROLLED_FOR (int i = 0; i < WIDTH / 2; i++) {
    if (FP8_INPUT && GROUP == 0) sums[i] *= token_scales[tile.first_token + i / 4 * 8 + lane_index() % 4 * 2 + i % 2];
    sums[i] = fmaf(sums[i], scales[i / 2 % 2], biases[i / 2 % 2]);
  }
  if constexpr (OUTPUT == ToF32) write_f32(sums, y, tile, row);
  else write_bf16(sums, shared, y, tile, panel);
}

struct WgmmaArguments {
  TensorMap x;
  const float* token_scales;  // [group][token], padded to whole tiles
  Matrix w;
  Product y;
};

KERNEL(THREADS, 1) gemm_wgmma(const __grid_constant__ WgmmaArguments arguments) {
  const auto& [x, token_scales, w, y] = arguments;
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  Shared& shared = *(Shared*)dynamic_shared;
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(2);
    shared.empty[threadIdx.x].init(4 * PANELS * CLUSTER);
    publish_barriers();
  }
  if (CLUSTER > 1) sync_cluster();
  else __syncthreads();

  const int warp = warp_index();
  if (warp >= WEIGHT_WARP) {
    if (LENDS_REGISTERS) give_up_registers<KEPT_REGISTERS>();
    if (warp == WEIGHT_WARP && is_elected()) load_weights(shared, w, y);
    if (warp == INPUT_WARP && is_elected()) load_inputs(shared, w, x, token_scales, y);
  } else {
    if (LENDS_REGISTERS) take_registers<KEPT_REGISTERS, PANELS>();
    const Reader reader;
    Cursor cursor;
    wait_for_previous_kernel();
    let_next_kernel_start();
    for_each_tile(w, y, [&](const Tile& tile) {
      consume(shared, cursor, reader, tile, arguments.w, arguments.token_scales, arguments.y);
    });
  }
  if (CLUSTER > 1) sync_cluster();  // a block's barriers must outlive its partner's arrivals
}
