// What the two prefill attention kernels share: the tile of queries, and the online softmax over its scores.
//
// A tile's rows are consecutive tokens of one sequence, each with all the query heads of one KV head. So keys
// are read once per group, and the causal edge wastes little. A warp has 16 rows, and registers for the sums of
// 256 columns: a wider head is dealt out to two sets of four warps, and its tile is half as high.
#pragma once
#include "kv.cuh"

constexpr int COLUMN_PARTS = ceil_div(HEAD_SIZE, 256), PART_COLUMNS = HEAD_SIZE / COLUMN_PARTS;
constexpr int TILE_ROWS = 128 / COLUMN_PARTS;
constexpr int BF16_ATOMS = CACHED_SIZE / 32;
constexpr int WIDE_PAGE_BYTES = 2 * BF16_ATOMS * ATOM_BYTES;  // in shared memory, where keys and values are bf16
static_assert(GROUP_HEADS <= TILE_ROWS);

struct TileEntry {
  int first_row, tokens;
};

struct PrefillArguments {
  Layer layer;
  const TileEntry* entries;
  int items;  // entries times KV heads
};

// A lane's first row, and its warp's first column.
INLINE int lane_row() { return warp_index() * 16 % TILE_ROWS + lane_index() / 4; }
INLINE int warp_column() { return COLUMN_PARTS == 1 ? 0 : warp_index() / 4 * PART_COLUMNS; }

// Work item `index`: the host lists tiles longest first, and KV heads vary fastest.
struct Tile {
  int first_row, tokens, first_position, kv_head;
  int first_key, key_tiles;
  const int* pages;

  INLINE Tile(const Layer& layer, const TileEntry* entries, int index) {
    const TileEntry entry = entries[index / KV_HEADS];
    const TokenRow token = layer.rows[entry.first_row];
    first_row = entry.first_row, tokens = entry.tokens, first_position = token.position, kv_head = index % KV_HEADS;
    first_key = layer.first_visible(first_position) / PAGE_TOKENS * PAGE_TOKENS;
    key_tiles = ceil_div(first_position + tokens - first_key, KEYS);
    pages = layer.tables + token.pages;
  }

  // Rows past the last token repeat it, and are not written.
  INLINE int token(int row) const { return min(row / GROUP_HEADS, tokens - 1); }
  INLINE int head(int row) const { return kv_head * GROUP_HEADS + row % GROUP_HEADS; }
  INLINE const bf16* query(const Layer& layer, int row) const { return layer.head(first_row + token(row), head(row)); }

  // Page `page` of key tile `key_tile`. Past the sequence's end it is the last page again, wholly masked.
  INLINE const u8* keys(const Layer& layer, int key_tile, int page) const {
    const int position = min(first_key + key_tile * KEYS + page * PAGE_TOKENS, first_position + tokens - 1);
    return layer.keys(pages[position / PAGE_TOKENS], kv_head);
  }
};

// The running attention of a lane's two rows, `row` and `row + 8`.
struct Softmax {
  float sums[PART_COLUMNS / 2] = {};
  float largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {}, shrink[2];

  // Masks a key tile's scores and turns them into weights. `shrink_sums` must come before they are used.
  INLINE void weigh(float (&scores)[KEYS / 2], const Layer& layer, const Tile& tile, int row, int key_tile) {
    const int first_key = tile.first_key + key_tile * KEYS;
    if (first_key + KEYS - 1 > tile.first_position ||
        first_key < layer.first_visible(tile.first_position + tile.tokens - 1)) {
      UNROLLED_FOR (int r = 0; r < 2; r++) {
        const int lead = tile.first_position + tile.token(row + 8 * r) - first_key - lane_index() % 4 * 2;
        UNROLLED_FOR (int i = 0; i < KEYS / 4; i++) {
          // A key after the query has a negative distance, which is huge as an unsigned number.
          if (u32(lead - (i / 2 * 8 + i % 2)) >= u32(layer.window)) scores[i / 2 * 4 + 2 * r + i % 2] = -INFINITY;
        }
      }
    }
    UNROLLED_FOR (int r = 0; r < 2; r++) {
      float most[2] = {-INFINITY, -INFINITY}, added[2] = {};
      UNROLLED_FOR (int i = 0; i < KEYS / 4; i++) most[i % 2] = fmaxf(most[i % 2], scores[i / 2 * 4 + 2 * r + i % 2]);
      const float next = fmaxf(largest[r], warp_max<1, 4>(fmaxf(most[0], most[1])) * SCORE_SCALE);
      shrink[r] = fast_exp2(largest[r] - next);
      largest[r] = next;
      UNROLLED_FOR (int i = 0; i < KEYS / 4; i++) {
        float& score = scores[i / 2 * 4 + 2 * r + i % 2];
        score = fast_exp2(fmaf(score, SCORE_SCALE, -next));
        added[i % 2] += score;
      }
      total[r] = fmaf(total[r], shrink[r], added[0] + added[1]);
    }
  }

  INLINE void shrink_sums() {
    UNROLLED_FOR (int i = 0; i < PART_COLUMNS / 2; i++) sums[i] *= shrink[i / 2 % 2];
  }

  INLINE void write(const Layer& layer, const Tile& tile, int row) const {
    const int t = lane_index() % 4;
    UNROLLED_FOR (int r = 0; r < 2; r++, row += 8) {
      const float scale = 1 / layer.with_sink(warp_sum<1, 4>(total[r]), largest[r], tile.head(row));
      bf16* out = layer.out + u64(tile.first_row + tile.token(row)) * layer.out_stride + tile.head(row) * HEAD_SIZE;
      out += warp_column();
      const bf16* gates = tile.query(layer, row) + HEAD_SIZE + warp_column() + 2 * t;
      UNROLLED_FOR (int i = 2 * r; i < PART_COLUMNS / 2; i += 8) {
        // Neighbours trade pairs, so that a quad writes a whole sector.
        const auto pair = [&](int at, int column) {
          const float2 open = layer.opening(gates + column);
          return to_bf16x2(sums[at] * scale * open.x, sums[at + 1] * scale * open.y);
        };
        const bf16x2 first = pair(i, i / 8 * 16), second = pair(i + 4, i / 8 * 16 + 8);
        const bf16x2 traded = __shfl_xor_sync(ALL_LANES, t % 2 ? first : second, 1);
        const uint2 four = t % 2 ? uint2{traded, second} : uint2{first, traded};
        if (row < tile.tokens * GROUP_HEADS) *(uint2*)(out + i / 8 * 16 + t % 2 * 8 + t / 2 * 4) = four;
      }
    }
  }
};
