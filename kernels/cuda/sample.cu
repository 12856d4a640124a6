// Turns a row of logits into a token: penalties, bias and mask, softmax, min-p, top-k, top-p and log-probabilities.
//
// Work:   a cluster of blocks per pick, in a few passes over the row, which stays in L2. Nothing is sorted. The sample
//         is the largest of logit / temperature + Gumbel noise; top-k is a radix select; top-p rejects a winner that
//         too much mass lies above, and tries again among the tokens above it, with the same noise.
// Order:  sums run in a fixed order and atomics are on integers, so a pick depends on its row and the cluster's size.
#include "cluster.cuh"
#include "step.cuh"

constexpr int THREADS = 1024;
constexpr int MAX_TOP_LOGPROBS = 20;
constexpr int NO_TOKEN = 0x7fffffff;
constexpr float HOPELESS = -30.0f;  // no noise lifts a token this far below the best one above it

struct Picked {
  int token;
  float logprob;
  u32 experts_read;  // rides along, since this is what reaches the host
  int top_tokens[MAX_TOP_LOGPROBS];
  float top_logprobs[MAX_TOP_LOGPROBS];
};

// A thread's place among those of its pick, and their number.
INLINE int team_thread() { return cluster_rank() * THREADS + threadIdx.x; }
INLINE int team_threads() { return cluster_blocks() * THREADS; }

// The largest score, and among equals the lowest token. NaN and negative infinity never win.
struct Best {
  float score;
  int token;

  static INLINE Best none() { return {-INFINITY, NO_TOKEN}; }

  // A thread meets its tokens in rising order.
  INLINE void offer(float other_score, int other_token) {
    if (other_score > score) score = other_score, token = other_token;
  }
  INLINE Best of_team() const {
    return cluster_reduce(*this, none(), [](Best best) {
      const float score = warp_max(best.score);
      return Best{score, __reduce_min_sync(ALL_LANES, best.score == score ? best.token : NO_TOKEN)};
    });
  }
};

struct Row {
  const float* logits;  // padded to a multiple of four
  int width;

  // Calls `visit(logit, token)` on this thread's tokens, with LOADS loads in flight.
  template <int LOADS = 4, class Visit> INLINE void each(Visit visit) const {
    const int stride = 4 * team_threads();
    for (int first = 4 * team_thread(); first < width; first += stride * LOADS) {
      float4 quads[LOADS];
      UNROLLED_FOR (int i = 0; i < LOADS; i++)
        quads[i] = *(const float4*)(logits + min(first + stride * i, (width - 1) / 4 * 4));
      UNROLLED_FOR (int i = 0; i < LOADS; i++) {
        const float values[4] = {quads[i].x, quads[i].y, quads[i].z, quads[i].w};
        UNROLLED_FOR (int j = 0; j < 4; j++) {
          const int token = first + stride * i + j;
          if (token < width) visit(values[j], token);
        }
      }
    }
  }
  INLINE Best best_of_thread() const {
    Best best = Best::none();
    each<8>([&](float logit, int token) { best.offer(logit, token); });
    return best;
  }
};

// Writes the row with its penalties, bias and mask to `out`, which first holds each token's count.
INLINE void adjust(const Row& row, const Pick& pick, bool penalized, const int* tables, const int* history,
                   const u32* extras, const u32* mask, float* out) {
  constexpr u32 IN_PROMPT = 1u << 31;
  u32* counts = (u32*)out;
  if (penalized) {
    for (int token = team_thread(); token < row.width; token += team_threads()) counts[token] = 0;
    sync_cluster();
    const TokenRow last = ((const TokenRow*)tables)[pick.row];
    for (int position = team_thread(); position <= last.position; position += team_threads()) {
      u32* count = counts + history[tables[last.pages + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS];
      if (position < pick.prompt_tokens) atomicOr(count, IN_PROMPT);
      else atomicAdd(count, 1);
    }
    __threadfence();
    sync_cluster();
  }
  row.each([&](float logit, int token) {
    if (const u32 count = penalized ? counts[token] : 0) {
      const float times = count & ~IN_PROMPT;
      logit = logit > 0 ? logit / pick.repetition_penalty : logit * pick.repetition_penalty;
      logit -= times * pick.frequency_penalty + fminf(times, 1.0f) * pick.presence_penalty;
    }
    out[token] = !mask || mask[token / 32] >> token % 32 & 1 ? logit : -INFINITY;
  });
  sync_cluster();
  for (int i = team_thread(); i < pick.bias_count; i += team_threads()) {
    out[extras[pick.bias + 2 * i]] += __uint_as_float(extras[pick.bias + 2 * i + 1]);
  }
  sync_cluster();
}

// Integers that sort as the floats do.
INLINE u32 sort_key(float value) {
  const u32 bits = __float_as_uint(value + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
INLINE float from_sort_key(u32 key) { return __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key); }

// The k-th largest logit, a byte at a time.
INLINE float kth_largest(const Row& row, int k, float largest_of_thread) {
  // The k-th largest of a block's threads' maxima is a floor that spares nearly every token its atomic.
  u32 floor = 0;
  for (u32 bit = 1u << 31; bit; bit >>= 1) {
    if (__syncthreads_count(sort_key(largest_of_thread) >= (floor | bit)) >= k) floor |= bit;
  }
  __shared__ int own_bins[256], bins[256], chosen[2];
  u32 prefix = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) own_bins[threadIdx.x] = bins[threadIdx.x] = 0;
    __syncthreads();
    row.each([&](float logit, int) {
      const u32 key = sort_key(logit);
      if (key >= floor && (key ^ prefix) >> shift < 256) atomicAdd(&own_bins[key >> shift & 255], 1);
    });
    sync_cluster();
    for (int i = threadIdx.x; i < 256 * cluster_blocks(); i += THREADS)
      atomicAdd(&bins[i % 256], *in_block(i / 256, &own_bins[i % 256]));
    sync_cluster();
    if (threadIdx.x < 256) {
      int above = 0;
      for (int bin = 0; bin < 256; bin++) above += bin > threadIdx.x ? bins[bin] : 0;
      if (above < k && k <= above + bins[threadIdx.x]) chosen[0] = threadIdx.x, chosen[1] = k - above;
    }
    __syncthreads();
    prefix |= u32(chosen[0]) << shift, k = chosen[1];
  }
  return from_sort_key(prefix);
}

// As in numerics.rs.
INLINE float gumbel(u64 key, int token) {
  const float uniform = (float(u32(hash(key, token) >> 32)) + 0.5f) / 4294967296.0f;
  return -__logf(-log1pf(-fminf(uniform, 0.99999994f)));
}

INLINE int choose(const Row& row, const Pick& pick) {
  const Best mine = row.best_of_thread(), best = mine.of_team();
  if (pick.inverse_temperature == 0 || !isfinite(best.score)) return best.token;

  const float least = pick.top_k > 0 && pick.top_k < row.width ? kth_largest(row, pick.top_k, mine.score) : -INFINITY;
  const float floor = fmaxf(pick.log_min_p, HOPELESS);
  const u64 key = pick.noise_key[0] | u64(pick.noise_key[1]) << 32;
  int token = NO_TOKEN;
  float above = -INFINITY, allowed_mass = 0;
  while (true) {
    Best winner = Best::none();
    float mass = 0;
    row.each<2>([&](float logit, int candidate) {
      const float score = (logit - best.score) * pick.inverse_temperature;
      if (!(logit > above && logit >= least && score >= floor)) return;
      mass += __expf(score);
      winner.offer(score + gumbel(key, candidate), candidate);
    });
    winner = winner.of_team();
    if (pick.top_p >= 1) return winner.token;
    mass = cluster_sum(mass);
    if (winner.token == NO_TOKEN || mass < allowed_mass) return token;
    if (token == NO_TOKEN) allowed_mass = pick.top_p * mass;
    token = winner.token, above = row.logits[token];
  }
}

INLINE void report_logprobs(const Row& row, int token, int alternatives, Picked& result) {
  Best mine = row.best_of_thread(), best = mine.of_team();
  const float largest = best.score;
  float mass = 0;
  row.each([&](float logit, int) { mass += __expf(logit - largest); });
  const float log_total = logf(cluster_sum(mass));
  if (team_thread() == 0 && token != NO_TOKEN) result.logprob = row.logits[token] - largest - log_total;

  for (int rank = 0; rank < alternatives; rank++) {
    if (team_thread() == 0)
      result.top_tokens[rank] = best.token, result.top_logprobs[rank] = best.score - largest - log_total;
    if (rank + 1 == alternatives) break;
    if (mine.token == best.token) {  // only the winner's thread needs a new candidate
      mine = Best::none();
      row.each([&](float logit, int other) {
        if (logit < best.score || (logit == best.score && other > best.token)) mine.offer(logit, other);
      });
    }
    best = mine.of_team();
  }
}

struct SampleArguments {
  const int* tables;
  const Pick* picks;
  const float* logits;
  int stride, width;
  const int* history;
  const u32* extras;  // unless null: the offset in it of each pick's mask or zero, then biases, then masks
  float* scratch;
  int* picked;
  Picked* results;  // in host memory
  const u32* experts_read;
};

KERNEL(THREADS) sample(SampleArguments arguments) {
  auto [tables, picks, logits, stride, width, history, extras, scratch, picked, results, experts_read] = arguments;
  wait_for_previous_kernel();
  const int index = blockIdx.x / cluster_blocks();
  const Pick pick = picks[index];
  if (blockIdx.x == 0 && threadIdx.x == THREADS - 1) results->experts_read = *experts_read;
  const Row raw = {logits + u64(index) * stride, width};
  const u32* mask = extras && extras[index] ? extras + extras[index] : nullptr;
  const bool penalized = pick.repetition_penalty != 1 || pick.frequency_penalty != 0 || pick.presence_penalty != 0;

  Row row = raw;
  if (penalized || mask || pick.bias_count > 0) {
    scratch += u64(index) * stride;
    adjust(raw, pick, penalized, tables, history, extras, mask, scratch);
    row.logits = scratch;
  }
  const int token = choose(row, pick);
  if (team_thread() == 0) picked[index] = token == NO_TOKEN ? 0 : token, results[index].token = token;
  if (pick.top_logprobs >= 0)
    report_logprobs(raw, pick.target >= 0 ? pick.target : token, pick.top_logprobs, results[index]);
}
