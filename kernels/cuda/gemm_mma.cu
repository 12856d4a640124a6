// Y = X W' for many tokens on any supported card: cp.async fills a ring in shared memory, and mma.sync empties it.
//
// Given:  the matrix's format; OUTPUT and ACTIVATION; PANELS and TOKENS of the tile; STAGES and STAGE_COLUMNS of the
//         ring; a warp's WARP_TILES of 16 rows and its WARP_TOKENS; ROUTED; FP8_INPUT, as in gemm_wgmma.cu.
// Work:   a block takes one tile over one split of K. Weights are on the tensor cores' M side. They stay packed in
//         shared memory, and each warp unpacks its own rows in registers.
// Bytes:  a 256 x 128 tile in bf16 does 85 FLOP per byte that it takes from L2, and a warp reads 128 bytes of shared
//         memory for each mma.
// Order:  each sum runs over K in order whatever the tile, so a token's result does not depend on the others.
#include "gemm.cuh"

constexpr int TILE_ROWS = PANELS * PANEL_ROWS, ROW_WARPS = TILE_ROWS / 16 / WARP_TILES;
constexpr int THREADS = 32 * ROW_WARPS * TOKENS / WARP_TOKENS;
constexpr int INPUT_BYTES = FP8_INPUT ? 1 : 2, INPUT_ATOMS = STAGE_COLUMNS * INPUT_BYTES / 64;
constexpr int STAGE_STEPS = STAGE_COLUMNS / STEP_COLUMNS;
constexpr int STAGE_GROUPS = GROUP > 0 ? ceil_div(STAGE_COLUMNS, GROUP_COLUMNS) : 0;
constexpr bool UNPACKS = FORMAT != Bf16 && !FP8_INPUT;
constexpr bool SCALES_STAGES = FP8_INPUT && GROUP > 0;  // a stage is then a group
static_assert(TOKENS % 16 == 0 && WARP_TILES % 2 == 0 && STAGE_COLUMNS % STEP_COLUMNS == 0 && STAGES > 1);

struct alignas(128) Stage {
  u8 inputs[INPUT_ATOMS][TOKENS / 8 * ATOM_BYTES];
  u8 codes[PANELS][STAGE_STEPS][PANEL_STEP_BYTES];
  alignas(16) ScalePair scales[PANELS][larger(STAGE_GROUPS, 1)][GROUP > 0 ? 32 : 2];
  alignas(16) float2 token_scales[SCALES_STAGES ? TOKENS / 2 : 1];
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES);

using Sums = float[WARP_TILES][WARP_TOKENS / 8][4];

struct MmaArguments {
  Matrix w;
  const u8* x;
  const float* token_scales;  // [group][token], padded to whole tiles
  int x_stride;               // in bytes
  Product y;
};

// A thread's part in filling the ring. Each call moves on by a stage. The copies take no branch, so that the compiler
// can spread them among the products.
struct Loader {
  static constexpr int ROUND_TOKENS = THREADS / (4 * INPUT_ATOMS);
  static constexpr int PANEL_BYTES = sizeof(Stage::codes[0]), SCALE_PIECES = sizeof(Stage::scales[0]) / 16;
  static_assert(ROUND_TOKENS % 8 == 0 && PANEL_BYTES % (16 * THREADS) == 0);
  const MmaArguments& arguments;
  const u8 *codes, *inputs;
  const Scale* scales;
  int first_token, end_column, tokens_left, input_offset;

  // Eight threads take two tokens' rows of an atom, which cover every bank. Whatever the ring holds for a token past
  // the last reaches no result that is written.
  INLINE Loader(const MmaArguments& arguments, int row, int first_token, ColumnRange range)
      : arguments(arguments), first_token(first_token), end_column(range.end) {
    const int column = range.begin;
    const int chunk = threadIdx.x % 4, atom = threadIdx.x / 8 % INPUT_ATOMS;
    const int token = threadIdx.x / (8 * INPUT_ATOMS) * 2 + threadIdx.x / 4 % 2;
    codes = arguments.w.chunk(row, column / CHUNK_COLUMNS) + 16 * threadIdx.x;
    scales = arguments.w.group_scale(row, 0);
    inputs =
        arguments.x + u64(first_token + token) * arguments.x_stride + column * INPUT_BYTES + 64 * atom + 16 * chunk;
    tokens_left = kept(min(arguments.y.tokens - first_token, TOKENS) - token);
    input_offset = kept(atom * sizeof(Stage::inputs[0]) + token / 8 * ATOM_BYTES + atom_offset(token % 8, chunk));
  }

  INLINE void fetch_weights(Stage& stage, u32 column) {
    const u32 columns = arguments.w.columns;
    UNROLLED_FOR (int panel = 0; panel < PANELS; panel++) {
      const u8* from = codes + u64(columns / STEP_COLUMNS * PANEL_STEP_BYTES) * panel;
      UNROLLED_FOR (int at = 0; at < PANEL_BYTES; at += 16 * THREADS)
        copy_16_async_if(column < end_column, stage.codes[panel][0] + at + 16 * threadIdx.x, from + at);
    }
    codes += PANEL_BYTES;
    UNROLLED_FOR (int first = 0; first < (GROUP > 0) * PANELS * SCALE_PIECES; first += THREADS) {
      const u32 index = first + threadIdx.x,
                group = index / SCALE_PIECES * (columns / GROUP_COLUMNS) + column / GROUP_COLUMNS;
      copy_16_async_if(column < end_column && index < PANELS * SCALE_PIECES, (uint4*)stage.scales + index,
                       (const uint4*)(scales + group * PANEL_ROWS) + index % SCALE_PIECES);
    }
  }

  INLINE void fetch_inputs(Stage& stage, u32 column) {
    UNROLLED_FOR (int token = 0; token < TOKENS; token += ROUND_TOKENS) {
      copy_16_async_if(column < end_column && token < tokens_left,
                       stage.inputs[0] + input_offset + token / 8 * ATOM_BYTES,
                       inputs + u64(token) * u32(arguments.x_stride));
    }
    inputs += STAGE_COLUMNS * INPUT_BYTES;
    if (SCALES_STAGES && column < end_column && threadIdx.x < TOKENS / 4) {
      const float* of_group = arguments.token_scales + column / STAGE_COLUMNS * gridDim.x * TOKENS;
      copy_16_async((uint4*)stage.token_scales + threadIdx.x, of_group + first_token + 4 * threadIdx.x);
    }
  }
};

// The block's way through the ring.
struct Ring {
  Stage* stages;
  Loader loader;
  int slot = 0, spare = 0, ahead;  // the spare stage gets the columns from `ahead` on

  INLINE Ring(Stage* stages, Loader loader, int column) : stages(stages), loader(loader), ahead(column) {
    UNROLLED_FOR (; spare < STAGES - 1; spare++, ahead += STAGE_COLUMNS) fill(0), fill(1), end_async_group();
  }

  INLINE const Stage& stage() const { return stages[slot]; }

  // Called after each part of a stage's products, which would otherwise wait for the copies' addresses.
  INLINE void fill(int part) {
    if (UNPACKS && ahead >= loader.end_column) return;  // this branch keeps the compiler from running out of registers
    if (part == 0) loader.fetch_weights(stages[spare], ahead);
    if (part == 1) loader.fetch_inputs(stages[spare], ahead);
  }

  INLINE void advance() {
    end_async_group();
    spare = slot, slot = slot + 1 == STAGES ? 0 : slot + 1, ahead += STAGE_COLUMNS;
  }

  // Until the next stage is whole, and every warp has read the last.
  static INLINE void wait() {
    wait_for_async_groups<STAGES - 2>();
    __syncthreads();
  }
};

// A warp's part of the tile.
struct Warp {
  int first_row = warp_index() % ROW_WARPS * WARP_TILES * 16, first_token = warp_index() / ROW_WARPS * WARP_TOKENS;
  int lane = lane_index();
  int code_offsets[2], input_offsets[2];  // of the lane's rows in an atom's first two chunks, and in the others

  INLINE Warp() {
    UNROLLED_FOR (int i = 0; i < 2; i++) {
      code_offsets[i] =
          kept(first_row / PANEL_ROWS * sizeof(Stage::codes[0]) +
               (first_row % PANEL_ROWS / 8 + lane / 8 % 2) * ATOM_BYTES + atom_offset(lane % 8, 2 * i + lane / 16));
      input_offsets[i] = kept((first_token / 8 + lane / 16) * ATOM_BYTES + atom_offset(lane % 8, 2 * i + lane / 8 % 2));
    }
  }

  // Chunks 2 `pair` and 2 `pair` + 1 of the stage: for each, a word of the tile's top rows and of its bottom rows.
  INLINE uint4 codes(const Stage& stage, int tile, int pair) const {
    return load_matrices(stage.codes[0][pair / 2] + 2 * tile * ATOM_BYTES + code_offsets[pair % 2]);
  }

  // The 32 bytes of `slice`, for two sets of eight tokens.
  INLINE uint4 inputs(const Stage& stage, int sixteen, int slice) const {
    return load_matrices(stage.inputs[slice / 2] + 2 * sixteen * ATOM_BYTES + input_offsets[slice % 2]);
  }

  INLINE const ScalePair& scales(const Stage& stage, int tile, int column) const {
    return stage
        .scales[first_row / PANEL_ROWS][column / GROUP_COLUMNS][first_row % PANEL_ROWS / 2 + 8 * tile + lane / 4];
  }
};

INLINE void add_products(float (&sums)[WARP_TOKENS / 8][4], uint4 a, const uint4 (&inputs)[WARP_TOKENS / 16]) {
  UNROLLED_FOR (int n = 0; n < WARP_TOKENS / 8; n++) {
    const u32 b0 = word(inputs[n / 2], n % 2 * 2), b1 = word(inputs[n / 2], n % 2 * 2 + 1);
    if constexpr (FP8_INPUT) mma_fp8(sums[n], a.x, a.y, a.z, a.w, b0, b1);
    else mma(sums[n], a.x, a.y, a.z, a.w, b0, b1);
  }
}

// A warp's fragments for 32 bytes of each row, where the weights have the inputs' type.
struct Slice {
  uint4 inputs[WARP_TOKENS / 16], codes[WARP_TILES];

  INLINE Slice(const Stage& stage, const Warp& warp, int slice) {
    UNROLLED_FOR (int n = 0; n < WARP_TOKENS / 16; n++) inputs[n] = warp.inputs(stage, n, slice);
    UNROLLED_FOR (int tile = 0; tile < WARP_TILES; tile++) codes[tile] = warp.codes(stage, tile, slice);
  }
  INLINE void add_to(Sums& sums) const {
    UNROLLED_FOR (int tile = 0; tile < WARP_TILES; tile++) add_products(sums[tile], codes[tile], inputs);
  }
};

// Each slice is read during the products of the one before, across the barrier too, so the tensor cores never wait.
INLINE void multiply_direct(Sums& sums, Ring& ring, const Warp& warp, Slice& next) {
  constexpr int SLICES = 2 * STAGE_STEPS;
  UNROLLED_FOR (int slice = 0; slice < SLICES; slice++) {
    const Slice now = next;
    if (slice + 1 == SLICES) ring.advance(), ring.wait();
    next = Slice(ring.stage(), warp, (slice + 1) % SLICES);
    now.add_to(sums);
    if (slice + 1 < SLICES) ring.fill(slice);
    if (slice == 0 && SLICES == 2) ring.fill(1);
  }
}

INLINE void multiply_scaled(Sums& sums, Ring& ring, const Warp& warp) {
  const Stage& stage = ring.stage();
  Sums products = {};
  UNROLLED_FOR (int slice = 0; slice < 2 * STAGE_STEPS; slice++)
    Slice(stage, warp, slice).add_to(products), ring.fill(slice);
  UNROLLED_FOR (int i = 0; i < WARP_TILES * WARP_TOKENS / 8; i++) {
    const int tile = i % WARP_TILES, n = i / WARP_TILES;
    const float2 of_rows = *(const float2*)&warp.scales(stage, tile, 0);
    const float2 of_tokens = stage.token_scales[warp.first_token / 2 + 4 * n + warp.lane % 4];
    UNROLLED_FOR (int j = 0; j < 4; j++) {
      float& sum = sums[tile][n][j];
      sum = fmaf(products[tile][n][j] * (j % 2 ? of_tokens.y : of_tokens.x), j / 2 ? of_rows.y : of_rows.x, sum);
    }
  }
}

INLINE void multiply_unpacked(Sums& sums, Ring& ring, const Warp& warp) {
  const Stage& stage = ring.stage();
  constexpr int SLICES = larger(PAIRS / 2, 1);  // of 16 columns, in a chunk
  uint4 words[WARP_TILES];
  ChunkScale scales[WARP_TILES][2];
  UNROLLED_FOR (int chunk = 0; chunk < 4 * STAGE_STEPS; chunk++) {
    uint4 inputs[SLICES][WARP_TOKENS / 16];
    UNROLLED_FOR (int i = 0; i < SLICES * WARP_TOKENS / 16; i++)
      inputs[i % SLICES][i / SLICES] = warp.inputs(stage, i / SLICES, chunk * SLICES + i % SLICES);
    UNROLLED_FOR (int tile = 0; tile < WARP_TILES; tile++) {
      if (chunk % 2 == 0) words[tile] = warp.codes(stage, tile, chunk / 2);
      if (GROUP > 0 && (FACTORS || chunk * CHUNK_COLUMNS % GROUP_COLUMNS == 0)) {
        const ScalePair& stored = warp.scales(stage, tile, chunk * CHUNK_COLUMNS);
        scales[tile][0] = {stored.top, chunk % 4}, scales[tile][1] = {stored.bottom, chunk % 4};
      }
      const Unpacker top(scales[tile][0]), bottom(scales[tile][1]);
      const auto pair = [&](int run, int half) {
        return (half ? bottom : top).pair(word(words[tile], chunk % 2 * 2 + half), run, warp.lane % 4);
      };
      UNROLLED_FOR (int s = 0; s < SLICES; s++)
        add_products(sums[tile], {pair(2 * s, 0), pair(2 * s, 1), pair(2 * s + 1, 0), pair(2 * s + 1, 1)}, inputs[s]);
    }
    ring.fill(chunk);
  }
}

// `row` and `token` are the warp's first.
INLINE void write(const Sums& sums, const Product& y, int row, int token, int split) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  UNROLLED_FOR (int n = 0; n < WARP_TOKENS / 8; n++, token += 8) {
    if constexpr (OUTPUT == ToF32) {
      float* corner = (float*)y.values + u64(split * y.tokens + token + 2 * t) * y.stride + row + g;
      UNROLLED_FOR (int i = 0; i < 4 * WARP_TILES; i++) {
        if (token + 2 * t + i % 2 < y.tokens) corner[i % 2 * y.stride + i / 2 * 8] = sums[i / 4][n][i % 4];
      }
    } else {
      // Turned so that a quad holds eight results of token g. Neighbours then trade pairs, and it writes a whole
      // sector.
      const auto eight = [&](int i) {
        const float* c = OUTPUT == ToGated ? sums[i][n] : sums[i / 2][n] + i % 2 * 2;
        return transpose(OUTPUT == ToGated ? to_bf16x2(gated<ACTIVATION>(c[0], c[2]), gated<ACTIVATION>(c[1], c[3]))
                                           : to_bf16x2(c[0], c[1]));
      };
      bf16* out = (bf16*)y.values + u64(split * y.tokens + token + g) * y.stride + (OUTPUT == ToGated ? row / 2 : row);
      UNROLLED_FOR (int i = 0; i < (OUTPUT == ToGated ? 1 : 2) * WARP_TILES; i += 2) {
        const bf16x2 first = eight(i), second = eight(i + 1);
        const bf16x2 traded = __shfl_xor_sync(ALL_LANES, t % 2 ? first : second, 1);
        const uint2 four = t % 2 ? uint2{traded, second} : uint2{first, traded};
        if (token + g < y.tokens) *(uint2*)(out + 8 * i + t % 2 * 8 + t / 2 * 4) = four;
      }
    }
  }
}

KERNEL(THREADS, larger((TOKENS < 64 ? 512 : 256) / THREADS, 1)) gemm_mma(MmaArguments arguments) {
  extern __shared__ __align__(128) u8 dynamic_shared[];
  const Matrix& w = arguments.w;
  Product& y = arguments.y;
  const int first_row = blockIdx.y * TILE_ROWS, split = blockIdx.z;
  int first_token = blockIdx.x * TOKENS, stored_row = first_row;
  if (ROUTED) {
    if (blockIdx.x >= y.tiles->tiles) return;
    const ExpertTile entry = y.tiles[blockIdx.x];
    first_token = entry.first_row, y.tokens = entry.end_row, stored_row += entry.expert * w.rows;
  }
  const ColumnRange range(w, split, y.splits);
  const Warp warp;
  Ring ring((Stage*)dynamic_shared, Loader(arguments, stored_row, first_token, range), range.begin);

  Sums sums = {};
  if constexpr (UNPACKS || SCALES_STAGES) {
#pragma unroll 1
    for (int column = range.begin; column < range.end; column += STAGE_COLUMNS, ring.advance()) {
      ring.wait();
      UNPACKS ? multiply_unpacked(sums, ring, warp) : multiply_scaled(sums, ring, warp);
    }
  } else {
    ring.wait();
    Slice next(ring.stage(), warp, 0);
#pragma unroll 1
    for (int column = range.begin; column < range.end; column += STAGE_COLUMNS) multiply_direct(sums, ring, warp, next);
  }

  UNROLLED_FOR (int half = 0; half < 2 * WARP_TILES; half++) {
    const int row = stored_row + warp.first_row + 8 * half + warp.lane / 4;
    const float scale = w.row_scale(row), bias = split == 0 ? w.row_bias(row) : 0.0f;
    UNROLLED_FOR (int i = 0; i < WARP_TOKENS / 4; i++) {
      float& sum = sums[half / 2][i / 2][half % 2 * 2 + i % 2];
      const int token = first_token + warp.first_token + i / 2 * 8 + warp.lane % 4 * 2 + i % 2;
      sum = fmaf(FP8_INPUT && GROUP == 0 ? sum * arguments.token_scales[token] : sum, scale, bias);
    }
  }
  write(sums, y, first_row + warp.first_row, first_token + warp.first_token, split);
}
