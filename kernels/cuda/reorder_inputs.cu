// Puts a linear layer's inputs in the order of a matrix whose columns were sorted by group (GPTQ's desc_act).
// A negative entry of `order` stands for a column of padding.
#include "common.cuh"

struct ReorderArguments {
  const bf16* from;
  int from_stride;
  const int* order;
  bf16* to;
};

KERNEL(128) reorder_inputs(ReorderArguments arguments) {
  const auto& [from, from_stride, order, to] = arguments;
  let_next_kernel_start();
  const int column = blockIdx.y * 128 + threadIdx.x, source = order[column];
  wait_for_previous_kernel();
  to[u64(blockIdx.x) * gridDim.y * 128 + column] = source < 0 ? 0 : from[u64(blockIdx.x) * from_stride + source];
}
