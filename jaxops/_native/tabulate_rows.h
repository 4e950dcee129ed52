// What the tabulate kernels share: finding each slot's row, and evaluating its quintics.
#pragma once

#include <algorithm>
#include <limits>

#include "simd.h"
#include "tabulate.h"

#define JAXOPS_INLINE_LAMBDA __attribute__((always_inline))

namespace jaxops::tabulate {
inline namespace JAXOPS_ISA {

constexpr int kTile = 192;  // Slots that are located at a time.
constexpr int kFactorial[kTerms] = {1, 1, 2, 6, 24, 120};

template <int n>
using Int = std::integral_constant<int, n>;

// The lookups of one tile. Adjacent slots with the same x and table, such as padding, form a run
// and share a lookup, which is exact for any order of the slots. Masked slots are in no run.
template <class T>
struct Runs {
  int count;
  bool any_outside;
  int begin[kTile], end[kTile];  // Slots, counted from the tile's first.
  const T* row[kTile];
  alignas(kVectorBytes) T x[kTile];
  alignas(kVectorBytes) T t[kTile];  // From the row's left knot to x, clamped to the table.

  // Takes `size` <= kTile slots, starting at `first` among those of all atoms.
  void locate(const Problem<T>& p, int64_t first, int size, bool share_lookups) {
    lowest_ = p.below.start;
    highest_ = p.above.end;
    find_runs(p, first, size, share_lookups);
    find_rows(p);
  }

  bool outside(int run) const { return x[run] < lowest_ || x[run] >= highest_; }
  // Outside, the value is that at the table's end plus this times the slope there.
  T overshoot(int run) const { return x[run] - (x[run] < lowest_ ? lowest_ : highest_); }

 private:
  void find_runs(const Problem<T>& p, int64_t first, int size, bool share_lookups) {
    const T* slot_x = p.x + first;
    const bool* mask = p.mask ? p.mask + first : nullptr;
    const int32_t* index = p.table_index ? p.table_index + first : nullptr;
    const int64_t tables = p.tables, table_size = p.rows * kTerms * p.width;
    const T* coefficients = p.coefficients;
    int runs = 0;
    for (int slot = 0; slot < size;) {
      if (mask && !mask[slot]) {
        ++slot;
        continue;
      }
      const T value = slot_x[slot];
      const int32_t table = index ? index[slot] : 0;
      const bool known = table >= 0 && table < tables;
      x[runs] = known ? value : std::numeric_limits<T>::quiet_NaN();
      row[runs] = coefficients + (known ? table * table_size : 0);
      begin[runs] = slot++;
      while (share_lookups && slot < size && slot_x[slot] == value && (!mask || mask[slot]) &&
             (!index || index[slot] == table)) {
        ++slot;
      }
      end[runs++] = slot;
    }
    count = runs;
  }

  // The same arithmetic as `Grid.locate` in grid.py.
  void find_rows(const Problem<T>& p) {
    using Steps = typename VectorOf<int32_t, 4 * kLanes<T>>::type;
    int32_t row_number[kTile];
    Vec<T> outside_count{};
    for (int run = 0; run < count; run += kLanes<T>) {
      Vec<T> lane;
      for (int i = 0; i < kLanes<T>; ++i) lane[i] = static_cast<T>(i);
      Vec<T> v = lane < static_cast<T>(count - run) ? load(x + run) : splat(lowest_);
      outside_count += v < lowest_ ? splat<T>(1) : v >= highest_ ? splat<T>(1) : Vec<T>{};
      v = v < lowest_ ? splat(lowest_) : v;
      v = v > highest_ ? splat(highest_) : v;
      const auto of_segment = [&](T Segment<T>::* field) JAXOPS_INLINE_LAMBDA {
        const Vec<T> upper = v >= p.fine.end ? splat(p.above.*field) : splat(p.fine.*field);
        return v < p.fine.start ? splat(p.below.*field) : upper;
      };
      using S = Segment<T>;
      Vec<T> step = (v - of_segment(&S::start)) / of_segment(&S::stride);
      step = step > 0 ? step : Vec<T>{};  // Also sends NaN to a row of the table.
      step = step < of_segment(&S::last_step) ? step : of_segment(&S::last_step);
      step = __builtin_convertvector(__builtin_convertvector(step, Steps), Vec<T>);
      const Vec<T> knot_high = of_segment(&S::start_high) + step * of_segment(&S::stride_high);
      const Vec<T> knot_low = of_segment(&S::start_low) + step * of_segment(&S::stride_low);
      store(t + run, (v - knot_high) - knot_low);
      const Steps rows = __builtin_convertvector(of_segment(&S::first_row) + step, Steps);
      std::memcpy(row_number + run, &rows, sizeof rows);
    }
    const int64_t row_size = kTerms * p.width;
    for (int run = 0, runs = count; run < runs; ++run) row[run] += row_number[run] * row_size;
    any_outside = sum_lanes<T>(outside_count) > 0;
  }

  T lowest_, highest_;
};

// The first K Taylor coefficients at t, P^(k)(t) / k!, of up to one vector of a row's quintics.
template <int K, class T>
JAXOPS_INLINE void taylor(const T* row, int64_t width, int64_t lanes, Vec<T> t, Vec<T> (&g)[K]) {
  g[0] = load_first(row + (kTerms - 1) * width, lanes);
  JAXOPS_UNROLL
  for (int step = 1; step < kTerms; ++step) {
    JAXOPS_UNROLL
    for (int k = K - 1; k > 0; --k) {
      if (k == step) g[k] = g[k - 1];
      if (k < step) g[k] = g[k] * t + g[k - 1];
    }
    g[0] = g[0] * t + load_first(row + (kTerms - 1 - step) * width, lanes);
  }
}

// Calls body(column, lanes) for each vector of `columns`, with a constant for the whole ones.
template <class T, class Body>
JAXOPS_INLINE void for_each_vector(int64_t columns, const Body& body) {
  const int64_t rest = columns & (kLanes<T> - 1);
  for (int64_t column = 0; column < columns - rest; column += kLanes<T>) body(column, kLanes<T>);
  if (rest) body(columns - rest, rest);
}

// Calls body(Int<K>{}) with a compiled number of orders K that covers every array given.
// Continuing the table linearly takes the slope too.
template <class Pointer, class Body>
void with_orders(const Pointer (&by_order)[kTerms], bool any_outside, const Body& body) {
  if (by_order[3] || by_order[4] || by_order[5]) return body(Int<kTerms>{});
  if (by_order[2]) return body(Int<3>{});
  if (by_order[1] || any_outside) return body(Int<2>{});
  body(Int<1>{});
}

// Calls body(Int<C>{}, first, count) for blocks of count <= C channels.
template <class Body>
void for_each_channel_block(int64_t channels, const Body& body) {
  for (int64_t first = 0; first < channels; first += 4) {
    const int count = static_cast<int>(std::min<int64_t>(4, channels - first));
    count == 1 ? body(Int<1>{}, first, 1) : body(Int<4>{}, first, count);
  }
}

// Calls body(item) for each item, in chunks of some microseconds. No result depends on the split.
template <class Body>
void parallel_items(const Pool& pool, int64_t items, int64_t values_per_item, const Body& body) {
  constexpr int64_t kValuesPerChunk = 1 << 16, kChunksPerWorker = 3;
  const int64_t size = ceil_div(kValuesPerChunk, std::max<int64_t>(values_per_item, 256));
  const int64_t chunks = ceil_div(items, size);
  parallel_for(pool, chunks, ceil_div(chunks, kChunksPerWorker), [&](int64_t chunk, int64_t) {
    const int64_t end = std::min(items, (chunk + 1) * size);
    for (int64_t item = chunk * size; item < end; ++item) body(item);
  });
}

// Calls body(atom, first, size) for each tile of each atom, in parallel.
template <class T, class Body>
void parallel_tiles(const Problem<T>& p, const Pool& pool, const Body& body) {
  const int64_t tiles = ceil_div(p.slots, kTile);
  const int64_t values = std::min<int64_t>(p.slots, kTile) * p.width;
  parallel_items(pool, p.atoms * tiles, values, [&](int64_t item) {
    const int64_t atom = item / tiles, slot = item % tiles * kTile;
    body(atom, atom * p.slots + slot, static_cast<int>(std::min<int64_t>(kTile, p.slots - slot)));
  });
}

}  // namespace JAXOPS_ISA
}  // namespace jaxops::tabulate
