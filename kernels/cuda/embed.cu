// Looks up each token's row of the embedding table, and notes the token in its page for the sampler's penalties.
//
// Given:  the table's format.
// Work:   a block per token, a chunk per thread.
#include "unpack.cuh"
#include "step.cuh"

struct EmbedArguments {
  const TokenRow* rows;
  const int* picked;
  Matrix table;
  int first_token, table_tokens;
  int* history;
  float* out;
  int out_stride;
};

KERNEL(512) embed(EmbedArguments arguments) {
  const auto& [rows, picked, table, first_token, table_tokens, history, out, out_stride] = arguments;
  let_next_kernel_start();
  const TokenRow row = rows[blockIdx.x];
  wait_for_previous_kernel();
  const int token = row.token < 0 ? picked[~row.token] : row.token, index = token - first_token;
  if (threadIdx.x == 0 && row.position >= 0) history[row.page * PAGE_TOKENS + row.position % PAGE_TOKENS] = token;

  for (int column = 8 * threadIdx.x; column < out_stride; column += 8 * blockDim.x) {
    float4* to = (float4*)(out + u64(blockIdx.x) * out_stride + column);
    uint4 run = {};
    float scale = 0;
    if (index >= 0 && index < table_tokens && column < table.columns) {
      const Unpacker unpacker(chunk_scale(table, index, column));
      run = unpack_run<!SCALE_IS_APART>(unpacker, *(const uint4*)table.chunk(index, column / CHUNK_COLUMNS),
                                        column / 8 % PAIRS);
      scale = GROUP > 0 && SCALE_IS_APART ? unpacker.scale : table.row_scale(index);
    }
    to[0] = widen(uint2{run.x, run.y}) * scale;
    to[1] = widen(uint2{run.z, run.w}) * scale;
  }
}
