// out[k][slot, c] = sum over m of G^(k)_m(x) scale[slot, m] dy[atom, c, m]
#include <utility>

#include "tabulate_rows.h"

namespace jaxops::tabulate {
namespace {

// Shuffles that stay within 16 bytes are the cheap ones on every target.
template <class T>
constexpr int kQuadLanes = 16 / sizeof(T);
template <class T>
using Quad = typename VectorOf<T, 16>::type;

template <class T>
constexpr int pair_source(int lane, int parity) {
  constexpr int kHalf = kQuadLanes<T> / 2;
  const int within = lane % kQuadLanes<T>;
  return lane - within + within / kHalf * kLanes<T> + 2 * (within % kHalf) + parity;
}

template <class T, int parity, int... lane>
JAXOPS_INLINE Vec<T> pick(Vec<T> a, Vec<T> b, std::integer_sequence<int, lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, pair_source<T>(lane, parity)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){pair_source<T>(lane, parity)...});
#endif
}

// In each 16 bytes: the sums of a's adjacent lanes, then those of b's.
template <class T>
JAXOPS_INLINE Vec<T> add_pairs(Vec<T> a, Vec<T> b) {
  constexpr std::make_integer_sequence<int, kLanes<T>> lanes;
  return pick<T, 0>(a, b, lanes) + pick<T, 1>(a, b, lanes);
}

template <class T, int bytes = kVectorBytes>
JAXOPS_INLINE Quad<T> add_quads(typename VectorOf<T, bytes>::type v) {
  if constexpr (bytes == 16) {
    return v;
  } else {
    typename VectorOf<T, bytes / 2>::type halves[2];
    std::memcpy(halves, &v, bytes);
    return add_quads<T, bytes / 2>(halves[0] + halves[1]);
  }
}

// to[c] = factor times the sum of the lanes of v[c].
template <class T, int C>
JAXOPS_INLINE void store_lane_sums(T* to, const Vec<T> (&v)[C], T factor) {
  if constexpr (C == 1) {
    *to = sum_lanes<T>(v[0]) * factor;
  } else {
    JAXOPS_UNROLL
    for (int c = 0; c < C; c += kQuadLanes<T>) {
      Vec<T> mixed = add_pairs<T>(v[c], v[c + 1]);
      if constexpr (kQuadLanes<T> == 4) mixed = add_pairs<T>(mixed, add_pairs<T>(v[2], v[3]));
      const Quad<T> sums = add_quads<T>(mixed) * factor;
      std::memcpy(to + c, &sums, sizeof sums);
    }
  }
}

// C channels of one tile, with K orders.
template <class T, int K, int C>
class Projection {
 public:
  Projection(const Problem<T>& p, const Runs<T>& runs, int64_t first_slot)
      : p_(p), runs_(runs), first_slot_(first_slot) {}

  void run(int64_t atom, int64_t first_channel, int channels, T* const (&out)[kTerms]) {
    for (int c = 0; c < C; ++c) {
      const int64_t channel = first_channel + std::min(c, channels - 1);
      dy_[c] = p_.dy ? p_.dy + (atom * p_.channels + channel) * p_.width : nullptr;
    }
    p_.scale ? dot_all_runs<true>() : dot_all_runs<false>();
    if (runs_.any_outside) continue_linearly();
    for (int k = 0; k < K; ++k) {
      if (!out[k]) continue;
      T* to = out[k] + first_slot_ * p_.channels + first_channel;
      channels == C ? copy_to_slots(k, to, C) : copy_to_slots(k, to, channels);
    }
  }

 private:
  // As many runs at once as leave registers for their t and sums; they share the loads of dy.
  static constexpr int kGroup = std::clamp((kRegisters - C - K - 1) / (1 + K * C), 1, 4);

  template <bool scaled>
  void dot_all_runs() {
    int run = 0;
    for (; run + kGroup <= runs_.count; run += kGroup) dot_runs<kGroup, scaled>(run);
    for (; run < runs_.count; ++run) dot_runs<1, scaled>(run);
  }

  template <int N, bool scaled>
  JAXOPS_INLINE void dot_runs(int first) {
    const int64_t width = p_.width;
    const T *row[N], *scale[N];
    Vec<T> t[N], sum[N][K][C];
    JAXOPS_UNROLL
    for (int i = 0; i < N; ++i) {
      row[i] = runs_.row[first + i];
      scale[i] = scaled ? p_.scale + (first_slot_ + runs_.begin[first + i]) * width : nullptr;
      t[i] = splat(runs_.t[first + i]);
      JAXOPS_UNROLL
      for (int j = 0; j < K * C; ++j) sum[i][j / C][j % C] = Vec<T>{};
    }
    for_each_vector<T>(width, [&](int64_t m, int64_t lanes) JAXOPS_INLINE_LAMBDA {
      Vec<T> dy[C];
      JAXOPS_UNROLL
      for (int c = 0; c < C; ++c) {
        dy[c] = C > 1 || dy_[c] ? load_first(dy_[c] + m, lanes) : splat<T>(1);
      }
      JAXOPS_UNROLL
      for (int i = 0; i < N; ++i) {
        Vec<T> g[K];
        taylor<K>(row[i] + m, width, lanes, t[i], g);
        JAXOPS_UNROLL
        for (int k = 0; k < K; ++k) {
          if constexpr (scaled) g[k] *= load_first(scale[i] + m, lanes);
          JAXOPS_UNROLL
          for (int c = 0; c < C; ++c) sum[i][k][c] += dy[c] * g[k];
        }
      }
    });
    JAXOPS_UNROLL
    for (int i = 0; i < N; ++i) {
      JAXOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        store_lane_sums<T, C>(dots_[first + i][k], sum[i][k], static_cast<T>(kFactorial[k]));
      }
    }
  }

  void continue_linearly() {
    for (int run = 0; run < runs_.count; ++run) {
      if (!runs_.outside(run)) continue;
      for (int k = 1; k < K; ++k) {
        for (int c = 0; c < C; ++c) {
          if (k == 1) dots_[run][0][c] += runs_.overshoot(run) * dots_[run][k][c];
          if (k > 1) dots_[run][k][c] *= 0;
        }
      }
    }
  }

  JAXOPS_INLINE void copy_to_slots(int k, T* to, int channels) {
    const int64_t stride = p_.channels;
    for (int run = 0, runs = runs_.count; run < runs; ++run) {
      const int end = runs_.end[run];
      int slot = runs_.begin[run];
      do {
        std::memcpy(to + slot * stride, dots_[run][k], channels * sizeof(T));
      } while (++slot < end);
    }
  }

  const Problem<T>& p_;
  const Runs<T>& runs_;
  const int64_t first_slot_;
  const T* dy_[C];
  alignas(kVectorBytes) T dots_[kTile][K][C];
};

}  // namespace

template <Isa, class T>
void project(const Problem<T>& p, T* const (&out)[kTerms], const Pool& pool) {
  parallel_tiles(p, pool, [&](int64_t atom, int64_t first, int size) {
    for (T* result : out) {
      if (result && p.mask) std::fill_n(result + first * p.channels, size * p.channels, T{});
    }
    Runs<T> runs;
    runs.locate(p, first, size, !p.scale);
    with_orders(out, runs.any_outside, [&](auto orders) {
      for_each_channel_block(p.channels, [&](auto block, int64_t channel, int channels) {
        Projection<T, decltype(orders)::value, block()> projection(p, runs, first);
        projection.run(atom, channel, channels, out);
      });
    });
  });
}

template void project<kIsa>(const Problem<float>&, float* const (&)[kTerms], const Pool&);
template void project<kIsa>(const Problem<double>&, double* const (&)[kTerms], const Pool&);

}  // namespace jaxops::tabulate
