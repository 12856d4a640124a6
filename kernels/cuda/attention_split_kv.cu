// Attention for one query token over its pages: grouped-query, split across SMs, with an online softmax.
//
// Given:  the cache's shape; WARPS; CLUSTER; FUSED, whether to do rope_store's work for the token first.
// Work:   a block takes one KV head of one token, with up to eight of its query heads, over one split of the pages.
//         Warps take pages in turn, from memory straight to registers. Keys are the tensor cores' M side and heads
//         their N side, so K and V are read once for the whole group. Warps merge through shared memory; if there
//         are several splits, the block that finishes last merges them. A warp has registers for 128 columns, so a
//         team of warps takes each page of a wider head, and adds up its scores through shared memory.
// Delay:  a small step is bound by trips to memory. There a CLUSTER of blocks does one block's work, so that more warps
//         fetch a page while the previous kernel runs. The new token joins its page in registers.
// Bytes:  the visible K and V, once. 64 sequences of 2,048 tokens with 8 heads of 128 are 537 MB: 173 us at 3.1 TB/s.
// Order:  merges run in a fixed order, whichever block does them.
#include "kv.cuh"
#if CLUSTER > 1
#include "hopper.cuh"
#endif

constexpr int THREADS = 32 * WARPS;
constexpr int BLOCK_HEADS = smaller(GROUP_HEADS, 8);
constexpr int HEAD_BLOCKS = ceil_div(GROUP_HEADS, 8);
constexpr int SPLIT_BLOCKS = KV_HEADS * HEAD_BLOCKS;
constexpr int CHUNK_RUNS = 16 / RUN_BYTES;
constexpr int TEAM_WARPS = ceil_div(CACHED_SIZE, 128), TEAMS = WARPS / TEAM_WARPS;
constexpr int WARP_COLUMNS = CACHED_SIZE / TEAM_WARPS, WARP_ATOMS = ROW_ATOMS / TEAM_WARPS;
constexpr int RUNS = WARP_COLUMNS / 32;  // per lane and token
constexpr int QUADS = HEAD_SIZE / 4;
constexpr int SHARE = QUADS / CLUSTER;  // the quads of a head that each block of a cluster finishes
constexpr int HEAD_CHUNKS = HEAD_SIZE / CHUNK_RUNS / 8;
constexpr int SLOTS = BLOCK_HEADS + (PROJECTED == QueriesOnly ? 0 : 2);  // heads that a fused block prepares
static_assert(WARPS % TEAM_WARPS == 0);

// Split `index` of the `count` that a token's pages are cut into. A token's splits are listed one after the other,
// and the list is padded with zeros.
struct Split {
  int row, index, count;
};

// Attention over some of the positions: sums weighted by 2^(score - largest), and the total of those weights.
struct alignas(16) Partial {
  float sums[CACHED_SIZE];
  float largest, total;
};

struct SplitArguments {
  Layer layer;
  const Split* splits;
  Partial* partials;  // [split][query head]
  u32* counters;      // one for each block
};

// What preparing a head reads of the layer. In memory, each would cost a trip that queues behind the pages.
struct alignas(16) Constants {
  static constexpr int WIDTH = 16 * HEAD_LANES;  // a norm's weights are padded with zeros
  float frequencies[WIDTH / 2], query_norm[WIDTH], key_norm[WIDTH];

  INLINE void fetch(const Layer& layer) {
    static_assert(WIDTH <= 4 * THREADS);
    const int i = 4 * threadIdx.x;
    copy_16_async_if(i < ROTATED / 2, frequencies + i, layer.frequencies + i);
    copy_16_async_if(layer.query_norm && i < WIDTH, query_norm + i, layer.query_norm + i);
    copy_16_async_if(layer.query_norm && i < WIDTH, key_norm + i, layer.key_norm + i);
    end_async_group();
  }
  // The layer, with these in place of its own. The whole block must call this.
  INLINE Layer put_into(Layer layer) const {
    wait_for_async_groups<0>();
    __syncthreads();
    layer.frequencies = frequencies, layer.query_norm = layer.query_norm ? query_norm : nullptr;
    layer.key_norm = key_norm;
    return layer;
  }
};

struct Shared {
  alignas(16) bf16 queries[BLOCK_HEADS][CACHED_SIZE + 32];
  uint4 newest[2][HEAD_CHUNKS];  // the token's own key and value
  union {
    Constants constants;
    float4 scores[2][TEAM_WARPS > 1 ? THREADS : 1];  // of this page and the next
    Partial of_team[TEAMS][BLOCK_HEADS];
  };
};

// Without the shuffle of warp_index, since some lanes may ask alone.
INLINE int warp_column() { return threadIdx.x / 32 % TEAM_WARPS * WARP_COLUMNS; }

// Gives every warp of a team the sum of their scores.
INLINE void add_up_in_team(float (&scores)[4], float4* of_thread) {
  of_thread[threadIdx.x] = {scores[0], scores[1], scores[2], scores[3]};
  const int team = warp_index() / TEAM_WARPS;
  sync_threads(1 + team, 32 * TEAM_WARPS);
  float4 sum = {};
  UNROLLED_FOR (int w = 0; w < TEAM_WARPS; w++) sum = sum + of_thread[(team * TEAM_WARPS + w) * 32 + lane_index()];
  scores[0] = sum.x, scores[1] = sum.y, scores[2] = sum.z, scores[3] = sum.w;
}

// Lane (g, t) holds chunk t of each of its warp's atoms, for tokens g and g + 8.
struct Page {
  uint4 keys[2][WARP_ATOMS], values[2][WARP_ATOMS];

  INLINE void load(const u8* start) {
    const auto atom = [](int i) { return (i / WARP_ATOMS * ROW_ATOMS + i % WARP_ATOMS) * ATOM_BYTES; };
    start += warp_column() * RUN_BYTES + atom_offset(lane_index() / 4, lane_index() % 4);
    UNROLLED_FOR (int i = 0; i < 2 * WARP_ATOMS; i++) keys[i / WARP_ATOMS][i % WARP_ATOMS] = load_once(start + atom(i));
    start += PAGE_BYTES;
    UNROLLED_FOR (int i = 0; i < 2 * WARP_ATOMS; i++)
      values[i / WARP_ATOMS][i % WARP_ATOMS] = load_once(start + atom(i));
  }

  INLINE void replace(int token, const uint4 (&key_and_value)[2][HEAD_CHUNKS]) {
    UNROLLED_FOR (int i = 0; i < 2 * WARP_ATOMS; i++) {
      const int half = i / WARP_ATOMS, atom = i % WARP_ATOMS;
      const int chunk = warp_column() / CHUNK_RUNS / 8 + 4 * atom + lane_index() % 4;
      if (8 * half + lane_index() / 4 == token && chunk < HEAD_CHUNKS)
        keys[half][atom] = key_and_value[0][chunk], values[half][atom] = key_and_value[1][chunk];
    }
  }
};

// The first column of the run that lane t of a quad holds as its run `run`.
INLINE int run_column(int run, int t) { return ((run / CHUNK_RUNS * 4 + t) * CHUNK_RUNS + run % CHUNK_RUNS) * 8; }

// A warp's running attention. A lane keeps heads 2t and 2t + 1.
struct Running {
  float sums[RUNS][2][4] = {};
  float largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};

  // The page's tokens from `first` through `last` are visible.
  INLINE void add(const Page& page, const bf16* query, int first, int last, float4* team_scores) {
    const int g = lane_index() / 4, t = lane_index() % 4;
    float scores[4] = {};
    UNROLLED_FOR (int run = 0; run < RUNS; run++) {
      const int atom = run / CHUNK_RUNS, i = run % CHUNK_RUNS;
      mma_runs(scores, cached_run(page.keys[0][atom], i), cached_run(page.keys[1][atom], i),
               *(const uint4*)(query + run_column(run, t)));
    }
    if constexpr (TEAM_WARPS > 1) add_up_in_team(scores, team_scores);
    UNROLLED_FOR (int i = 0; i < 4; i++) {
      const int token = g + i / 2 * 8;
      scores[i] = token >= first && token <= last ? scores[i] * SCORE_SCALE : -INFINITY;
    }
    UNROLLED_FOR (int h = 0; h < 2; h++) {
      const float next = fmaxf(largest[h], warp_max<4, 32>(fmaxf(scores[h], scores[h + 2])));
      const float shrink = fast_exp2(largest[h] - next);
      largest[h] = next;
      scores[h] = fast_exp2(scores[h] - next), scores[h + 2] = fast_exp2(scores[h + 2] - next);
      total[h] = total[h] * shrink + scores[h] + scores[h + 2];
      UNROLLED_FOR (int i = 0; i < 4 * RUNS; i++) sums[i / 4][i / 2 % 2][i % 2 * 2 + h] *= shrink;
    }
    const bf16x2 early = transpose(to_bf16x2(scores[0], scores[1])), late = transpose(to_bf16x2(scores[2], scores[3]));
    UNROLLED_FOR (int run = 0; run < RUNS; run++) {
      const int atom = run / CHUNK_RUNS, i = run % CHUNK_RUNS;
      const uint4 a = cached_run(page.values[0][atom], i), b = cached_run(page.values[1][atom], i);
      mma(sums[run][0], transpose(a.x), transpose(a.y), transpose(b.x), transpose(b.y), early, late);
      mma(sums[run][1], transpose(a.z), transpose(a.w), transpose(b.z), transpose(b.w), early, late);
    }
  }

  INLINE void write(Partial (&heads)[BLOCK_HEADS]) const {
    const int g = lane_index() / 4, t = lane_index() % 4;
    UNROLLED_FOR (int h = 0; h < 2; h++) {
      const float warp_total = warp_sum<4, 32>(total[h]);
      if (2 * t + h >= BLOCK_HEADS) continue;
      Partial& partial = heads[2 * t + h];
      if (g == 0 && warp_column() == 0) partial.largest = largest[h], partial.total = warp_total;
      // Transposing made row g of the result from value g % 2 of a pair that lane g / 2 had loaded.
      float* to = partial.sums + warp_column() + g % 2;
      UNROLLED_FOR (int i = 0; i < 4 * RUNS; i++)
        to[run_column(i / 4, g / 2) + i % 4 * 2] = sums[i / 4][i / 2 % 2][i % 2 * 2 + h];
    }
  }
};

// Four columns of one head, merged over several partials.
struct Merged {
  float4 sums = {};
  float largest = NO_SCORE, total = 0;

  INLINE void add(float4 other_sums, float other_largest, float other_total) {
    const float next = fmaxf(largest, other_largest);
    const float mine = fast_exp2(largest - next), theirs = fast_exp2(other_largest - next);
    sums = sums * mine + other_sums * theirs;
    total = total * mine + other_total * theirs;
    largest = next;
  }
  INLINE uint2 result(const Layer& layer, int row, int head, int quad) const {
    const bf16* gates = layer.head(row, head) + HEAD_SIZE + 4 * quad;
    const float2 first = layer.opening(gates), second = layer.opening(gates + 2);
    return to_bf16x4(sums * (1 / layer.with_sink(total, largest, head)) * float4{first.x, first.y, second.x, second.y});
  }
};

INLINE Merged merge_teams(const Shared& shared, int head, int quad) {
  Merged merged;
  UNROLLED_FOR (int team = 0; team < TEAMS; team++) {
    const Partial& partial = shared.of_team[team][head];
    merged.add(((const float4*)partial.sums)[quad], partial.largest, partial.total);
  }
  return merged;
}

#if CLUSTER > 1
// Where the blocks of a cluster send what they have for this block's share of each head.
struct Inbox {
  float4 parts[CLUSTER][BLOCK_HEADS][SHARE + 1];  // the sums, and then their largest score and total
  Barrier full;

  INLINE void open(int heads) {
    if (threadIdx.x == 0) full.init(1), full.arrive_expecting(heads * sizeof(parts) / BLOCK_HEADS), publish_barriers();
    signal_cluster();
  }
  INLINE void send(int rank, int head, int quad, const Merged& merged) {
    full.send(quad / SHARE, &parts[rank][head][quad % SHARE], merged.sums);
    if (quad % SHARE == 0) full.send(quad / SHARE, &parts[rank][head][SHARE], {merged.largest, merged.total});
  }
  INLINE Merged receive(int head, int quad) {
    full.wait(0);
    Merged merged;
    UNROLLED_FOR (int rank = 0; rank < CLUSTER; rank++)
      merged.add(parts[rank][head][quad % SHARE], parts[rank][head][SHARE].x, parts[rank][head][SHARE].y);
    return merged;
  }
};
#endif

// Eight loads at a time, since each is a round trip to L2.
INLINE Merged merge_splits(const Partial* of_head, int quad, int splits) {
  Merged merged;
  for (int first = 0; first < splits; first += 8) {
    float4 sums[8];
    float2 weights[8];
    UNROLLED_FOR (int s = 0; s < 8; s++) {
      const Partial& partial = of_head[min(first + s, splits - 1) * QUERY_HEADS];
      sums[s] = ((const float4*)partial.sums)[quad], weights[s] = *(const float2*)&partial.largest;
    }
    UNROLLED_FOR (int s = 0; s < 8; s++) {
      if (first + s < splits) merged.add(sums[s], weights[s].x, weights[s].y);
    }
  }
  return merged;
}

// Counts this block in, and says whether it is the last of `splits`. The counter is left at zero.
INLINE bool finishes_last(u32* counter, int splits) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(splits - 1)
                 : "memory");
    last = before == splits - 1;
  }
  return __syncthreads_or(last);
}

// Consecutive clusters take the heads of one split.
KERNEL(THREADS, 512 / THREADS) attention_split_kv(SplitArguments arguments) {
  __shared__ Shared shared;
  const Layer& layer = arguments.layer;
  const int warp = warp_index(), team = warp / TEAM_WARPS;
  const int cluster = blockIdx.x / CLUSTER, rank = blockIdx.x % CLUSTER;
  const int entry = cluster / SPLIT_BLOCKS, kv_head = cluster % SPLIT_BLOCKS / HEAD_BLOCKS;
  const int first_head = kv_head * GROUP_HEADS + cluster % HEAD_BLOCKS * 8;
  const int heads = min(BLOCK_HEADS, (kv_head + 1) * GROUP_HEADS - first_head);
  const Split split = arguments.splits[entry];
  if (split.count == 0) {
    // One block must wait even if none has work, or the next kernel could overtake the previous one.
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }

  if (FUSED) shared.constants.fetch(layer);
  const TokenRow token = layer.rows[split.row];
#if CLUSTER > 1
  __shared__ Inbox inbox;
  inbox.open(heads);
#endif
  const int* pages = layer.tables + token.pages;
  const int first = layer.first_visible(token.position), newest = token.position / PAGE_TOKENS;
  const int visible_pages = newest + 1 - first / PAGE_TOKENS;
  const int begin = first / PAGE_TOKENS + visible_pages * split.index / split.count;
  const int end = first / PAGE_TOKENS + visible_pages * (split.index + 1) / split.count;

  // What earlier steps stored can be fetched while the previous kernel runs. That is all but the token's own key and
  // value, which the block that has their page stores, unless an earlier layer did.
  constexpr bool STORES = FUSED && PROJECTED != QueriesOnly;
  constexpr int STRIDE = TEAMS * CLUSTER;
  const bool stores = STORES && end > newest && (newest - begin) % CLUSTER == rank;
  Page page;
  int index = begin + team * CLUSTER + rank, page_id = pages[min(index, newest)];
  const bool fetched = FUSED && index < min(end, newest + STORES);
  if (fetched) page.load(layer.keys(page_id, kv_head));
  // A small step is bound by latency, so the page after that one starts for L2 as well.
  const int ahead = fetched ? index + STRIDE : index;
  if ((WARPS > 4 || CLUSTER > 1) && ahead < end) {
    const u8* start = layer.keys(pages[ahead], kv_head) + threadIdx.x % (32 * TEAM_WARPS) * 64;
    UNROLLED_FOR (int at = 0; at < 2 * PAGE_BYTES; at += TEAM_WARPS * 32 * 64) prefetch_to_l2(start + at);
  }

  const Layer near = FUSED ? shared.constants.put_into(layer) : layer;
  if (FUSED && warp * 32 < SLOTS * HEAD_LANES) {
    HeadSlice slice(near, token.position);
    wait_for_previous_kernel();
    let_next_kernel_start();  // no sooner, or the next product's weights would hold up the queries
    UNROLLED_FOR (int done = 0; done < SLOTS * HEAD_LANES; done += THREADS) {
      if (done + warp * 32 >= SLOTS * HEAD_LANES) break;
      const int slot = (done + threadIdx.x) / HEAD_LANES;  // the block's query heads, then its key, then its value
      const int cached = PROJECTED == QueriesOnly ? first_head : QUERY_HEADS + kv_head + (slot == heads ? 0 : KV_HEADS);
      slice.load_and_rotate(near, split.row, slot < heads ? first_head + slot : cached);
      if (slot < heads) {
        slice.store_query(shared.queries[slot], CACHED_SIZE);
      } else if (stores && slot < heads + 2) {
        slice.store_chunks([&](int chunk) { return &shared.newest[slot - heads][chunk]; });
        slice.store_in_cache(layer, token);
      }
    }
  } else {
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (int i = threadIdx.x; !FUSED && i < heads * (CACHED_SIZE / 8); i += THREADS) {
      const int head = i / (CACHED_SIZE / 8), column = i % (CACHED_SIZE / 8) * 8;
      const bf16* from = layer.head(split.row, first_head + head) + column;
      *(uint4*)&shared.queries[head][column] = column < HEAD_SIZE ? *(const uint4*)from : uint4{};
    }
  }
  __syncthreads();  // the queries, and the newest key and value, are written
  if (STORES && fetched && index == newest) page.replace(token.position % PAGE_TOKENS, shared.newest);

  Running running;
  const bf16* query = shared.queries[min(lane_index() / 4, heads - 1)] + warp_column();
  for (bool loaded = fetched, odd = false; index < end; index += STRIDE, loaded = false, odd = !odd) {
    if (!loaded) page.load(layer.keys(page_id, kv_head));
    page_id = pages[min(index + STRIDE, newest)];
    running.add(page, query, first - index * PAGE_TOKENS, token.position - index * PAGE_TOKENS, shared.scores[odd]);
  }
  if (TEAM_WARPS > 1) __syncthreads();  // the partials overlay the scores
  running.write(shared.of_team[team]);
  __syncthreads();

  uint2* out = (uint2*)(layer.out + u64(split.row) * layer.out_stride + first_head * HEAD_SIZE);
  Partial* partials = arguments.partials + u64(entry - split.index) * QUERY_HEADS + first_head;
#if CLUSTER > 1
  wait_for_cluster();  // every inbox is open
  for (int i = threadIdx.x; i < heads * QUADS; i += THREADS)
    inbox.send(rank, i / QUADS, i % QUADS, merge_teams(shared, i / QUADS, i % QUADS));
#endif
  for (int i = threadIdx.x; i < heads * SHARE; i += THREADS) {
    const int head = i / SHARE, quad = rank * SHARE + i % SHARE;
#if CLUSTER > 1
    const Merged merged = inbox.receive(head, quad);
#else
    const Merged merged = merge_teams(shared, head, quad);
#endif
    if (split.count == 1) {
      out[head * QUADS + quad] = merged.result(layer, split.row, first_head + head, quad);
      continue;
    }
    Partial& mine = partials[split.index * QUERY_HEADS + head];
    ((float4*)mine.sums)[quad] = merged.sums;
    if (i % SHARE == 0) mine.largest = merged.largest, mine.total = merged.total;  // the same from every rank
  }
  u32* counter = arguments.counters + blockIdx.x - split.index * SPLIT_BLOCKS * CLUSTER;
  if (split.count == 1 || !finishes_last(counter, split.count)) return;

  for (int i = threadIdx.x; i < heads * SHARE; i += THREADS) {
    const int head = i / SHARE, quad = rank * SHARE + i % SHARE;
    const Merged merged = merge_splits(partials + head, quad, split.count);
    out[head * QUADS + quad] = merged.result(layer, split.row, first_head + head, quad);
  }
}
