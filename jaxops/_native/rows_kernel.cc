#include "rows.h"
#include "rows_simd.h"

namespace jaxops {
namespace {

constexpr int32_t kEmpty = -1;

// With `scalar_rows` the width is known to be 1.
template <bool scalar_rows, class T, class Index>
int64_t merge_with(const Merge<T, Index> merge) {
  const int64_t width = scalar_rows ? 1 : merge.width;
  const uint64_t buckets = merge_buckets(merge.picks);
  const int shift = __builtin_clzll(buckets) + 1;
  std::memset(merge.buckets, kEmpty, buckets * sizeof(int32_t));
  int32_t found = 0;
  for (int64_t pick = 0; pick < merge.picks; ++pick) {
    const Index row = merge.indices[pick];
    if (!in_table(row, merge.rows)) {
      if (merge.slots) merge.slots[pick] = kEmpty;
      continue;
    }
    uint64_t bucket = scramble(row) >> shift;
    int32_t slot;
    while ((slot = merge.buckets[bucket]) != kEmpty && merge.unique[slot] != row) {
      bucket = (bucket + 1) & (buckets - 1);
    }
    if (merge.slots) merge.slots[pick] = slot == kEmpty ? found : slot;
    const T* value = merge.values + pick * width;
    if (slot == kEmpty) {
      T* sum = merge.sums + found * width;
      merge.unique[found] = row;
      merge.buckets[bucket] = found++;
      for_pieces<T>(width, [&](auto piece, int64_t at) JAXOPS_INLINE_LAMBDA {
        piece.store(sum + at, piece.load(value + at));
      });
    } else {
      T* sum = merge.sums + slot * width;
      for_pieces<T>(width, [&](auto piece, int64_t at) JAXOPS_INLINE_LAMBDA {
        piece.store(sum + at, piece.load(sum + at) + piece.load(value + at));
      });
    }
  }
  return found;
}

}  // namespace

template <Isa, class T, class Index>
int64_t merge_rows(const Merge<T, Index>& merge) {
  return merge.width == 1 ? merge_with<true>(merge) : merge_with<false>(merge);
}

template int64_t merge_rows<kIsa>(const Merge<float, int32_t>&);
template int64_t merge_rows<kIsa>(const Merge<float, int64_t>&);
template int64_t merge_rows<kIsa>(const Merge<double, int32_t>&);
template int64_t merge_rows<kIsa>(const Merge<double, int64_t>&);

}  // namespace jaxops
