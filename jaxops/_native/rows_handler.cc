#include <algorithm>
#include <cstring>
#include <limits>

#include "rows.h"

namespace jaxops {
namespace {

void merge(const Call& call) {
  const Buffer& values = call.operand("values");
  const int64_t picks = values.dim(0), width = values.dim(1), rows = call.integer("rows");
  require(rows >= 0 && picks <= INT32_MAX, "too many indices, or a negative number of rows");
  const int64_t slots = std::min(picks, rows);
  dispatch(values.dtype, [&](auto isa, auto zero) {
    dispatch_index(call.operand("indices").dtype, [&](auto index) {
      using T = decltype(zero);
      using Index = decltype(index);
      require(rows <= std::numeric_limits<Index>::max(), "too many rows for these indices");
      const Merge<T, Index> problem{
          rows,
          width,
          picks,
          call.input<Index>("indices", {picks}),
          call.input<T>("values", {picks, width}),
          call.output<Index>("unique", {slots}),
          call.output<T>("sums", {slots, width}),
          call.optional_output<int32_t>("slots", {picks}),
          static_cast<int32_t*>(call.scratch(merge_buckets(picks) * sizeof(int32_t)))};
      const int64_t found = merge_rows<decltype(isa)::value>(problem);
      std::fill(problem.unique + found, problem.unique + slots, static_cast<Index>(rows));
      std::fill(problem.sums + found * width, problem.sums + slots * width, zero);
    });
  });
}

void put_bfloat16(const Call& call) {
  const Buffer& table = call.result("table");
  const int64_t rows = table.dim(0), width = table.dim(1), picks = call.operand("indices").dim(0);
  auto* to = static_cast<uint16_t*>(table.checked_data(DType::bfloat16, {rows, width}));
  const auto* from = static_cast<const uint16_t*>(
      call.operand("values").checked_data(DType::bfloat16, {picks, width}));
  require(call.operand("table").data == to, "table must be updated in place");
  dispatch_index(call.operand("indices").dtype, [&](auto index) {
    const auto* indices = call.input<decltype(index)>("indices", {picks});
    for (int64_t pick = 0; pick < picks; ++pick) {
      if (!in_table(indices[pick], rows)) continue;
      std::copy_n(from + pick * width, width, to + indices[pick] * width);
    }
  });
}

const KernelRegistration kMerge("merge_rows", merge);
const KernelRegistration kPut("put_bfloat16_rows", put_bfloat16);

}  // namespace

JAXOPS_EXPORT int64_t jaxops_merge_rows_scratch(int64_t picks) {
  return merge_buckets(picks) * sizeof(int32_t) + kScratchAlignment;
}

}  // namespace jaxops
