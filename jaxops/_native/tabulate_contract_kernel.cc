// out[atom, c, m] = sum over slots and orders k of weights[k][slot, c] G^(k)_m(x) scale[slot, m]
#include "tabulate_rows.h"

namespace jaxops::tabulate {
namespace {

constexpr int kColumns = 256;  // Of the sums that stay in L1.

// One tile's share of C channels of one atom, with K orders.
template <class T, int K, int C>
class Contraction {
 public:
  Contraction(const Problem<T>& p, const Runs<T>& runs, int64_t first_slot)
      : p_(p), runs_(runs), first_slot_(first_slot) {}

  void run(int64_t first_channel, int channels, T* out, bool add_to_out) {
    gather_weights(first_channel, channels);
    for (int64_t column = 0; column < p_.width; column += kColumns) {
      const int64_t columns = std::min<int64_t>(kColumns, p_.width - column);
      T* to = out + first_channel * p_.width + column;
      for_each_vector<T>(columns, [&](int64_t m, int64_t lanes) JAXOPS_INLINE_LAMBDA {
        for (int c = 0; c < C; ++c) {
          const bool carried = add_to_out && c < channels;
          store(sums_[c] + m, carried ? load_first(to + c * p_.width + m, lanes) : Vec<T>{});
        }
      });
      p_.scale ? add_all_runs<true>(column, columns) : add_all_runs<false>(column, columns);
      for (int c = 0; c < channels; ++c) std::copy_n(sums_[c], columns, to + c * p_.width);
    }
  }

 private:
  // As many runs at once as leave registers for their t and weights.
  static constexpr int kGroup = std::clamp((kRegisters - C - K - 1) / (1 + K * C), 1, 4);

  void gather_weights(int64_t first_channel, int channels) {
    for (int k = 0; k < K; ++k) {
      if (!p_.weights[k]) {
        for (int run = 0; run < runs_.count; ++run) std::fill_n(weights_[run][k], C, T{});
        continue;
      }
      const T* from = p_.weights[k] + first_slot_ * p_.channels + first_channel;
      channels == C ? sum_weights(k, from, C) : sum_weights(k, from, channels);
    }
    if (runs_.any_outside) continue_linearly();
  }

  JAXOPS_INLINE void sum_weights(int k, const T* from, int channels) {
    const int64_t stride = p_.channels;
    for (int run = 0, runs = runs_.count; run < runs; ++run) {
      T sum[C] = {};
      int slot = runs_.begin[run];
      do {
        for (int c = 0; c < channels; ++c) sum[c] += from[slot * stride + c];
      } while (++slot < runs_.end[run]);
      for (int c = 0; c < C; ++c) weights_[run][k][c] = sum[c] * static_cast<T>(kFactorial[k]);
    }
  }

  void continue_linearly() {
    for (int run = 0; run < runs_.count; ++run) {
      if (!runs_.outside(run)) continue;
      for (int k = 1; k < K; ++k) {
        for (int c = 0; c < C; ++c) {
          if (k > 1) weights_[run][k][c] *= 0;
          if (k == 1 && p_.weights[0]) {
            weights_[run][k][c] += runs_.overshoot(run) * weights_[run][0][c];
          }
        }
      }
    }
  }

  template <bool scaled>
  void add_all_runs(int64_t column, int64_t columns) {
    int run = 0;
    for (; run + kGroup <= runs_.count; run += kGroup)
      add_runs<kGroup, scaled>(run, column, columns);
    for (; run < runs_.count; ++run) add_runs<1, scaled>(run, column, columns);
  }

  template <int N, bool scaled>
  JAXOPS_INLINE void add_runs(int first, int64_t column, int64_t columns) {
    const int64_t width = p_.width;
    const T *row[N], *scale[N];
    Vec<T> t[N], weight[N][K][C];
    JAXOPS_UNROLL
    for (int i = 0; i < N; ++i) {
      row[i] = runs_.row[first + i] + column;
      scale[i] =
          scaled ? p_.scale + (first_slot_ + runs_.begin[first + i]) * width + column : nullptr;
      t[i] = splat(runs_.t[first + i]);
      JAXOPS_UNROLL
      for (int j = 0; j < K * C; ++j)
        weight[i][j / C][j % C] = splat(weights_[first + i][j / C][j % C]);
    }
    for_each_vector<T>(columns, [&](int64_t m, int64_t lanes) JAXOPS_INLINE_LAMBDA {
      Vec<T> sum[C];
      JAXOPS_UNROLL
      for (int c = 0; c < C; ++c) sum[c] = load(sums_[c] + m);
      JAXOPS_UNROLL
      for (int i = 0; i < N; ++i) {
        Vec<T> g[K];
        taylor<K>(row[i] + m, width, lanes, t[i], g);
        JAXOPS_UNROLL
        for (int k = 0; k < K; ++k) {
          if constexpr (scaled) g[k] *= load_first(scale[i] + m, lanes);
          JAXOPS_UNROLL
          for (int c = 0; c < C; ++c) sum[c] += weight[i][k][c] * g[k];
        }
      }
      JAXOPS_UNROLL
      for (int c = 0; c < C; ++c) store(sums_[c] + m, sum[c]);
    });
  }

  const Problem<T>& p_;
  const Runs<T>& runs_;
  const int64_t first_slot_;
  alignas(kVectorBytes) T sums_[C][kColumns];
  alignas(kVectorBytes) T weights_[kTile][K][C];
};

template <class T>
void contract_atom(const Problem<T>& p, int64_t atom, T* out) {
  if (p.slots == 0) std::fill_n(out, p.channels * p.width, T{});
  Runs<T> runs;
  for (int64_t slot = 0; slot < p.slots; slot += kTile) {
    const int64_t first = atom * p.slots + slot;
    runs.locate(p, first, static_cast<int>(std::min<int64_t>(kTile, p.slots - slot)), !p.scale);
    with_orders(p.weights, runs.any_outside, [&](auto orders) {
      for_each_channel_block(p.channels, [&](auto block, int64_t channel, int channels) {
        Contraction<T, decltype(orders)::value, block()> contraction(p, runs, first);
        contraction.run(channel, channels, out, slot > 0);
      });
    });
  }
}

}  // namespace

template <Isa, class T>
void contract(const Problem<T>& p, T* out, const Pool& pool) {
  parallel_items(pool, p.atoms, p.slots * p.width,
                 [&](int64_t atom) { contract_atom(p, atom, out + atom * p.channels * p.width); });
}

template void contract<kIsa>(const Problem<float>&, float*, const Pool&);
template void contract<kIsa>(const Problem<double>&, double*, const Pool&);

}  // namespace jaxops::tabulate
