// out[slot, m] = sum over channels c and orders k of weights[k][slot, c] G^(k)_m(x) dy[atom, c, m]
#include "tabulate_rows.h"

namespace jaxops::tabulate {
namespace {

template <int K, class T>
void expand_slot(const Problem<T>& p, const Runs<T>& runs, int run, int64_t atom, int64_t slot,
                 T* out) {
  const int64_t width = p.width, channels = p.channels;
  const T* row = runs.row[run];
  const T* dy = p.dy ? p.dy + atom * channels * width : nullptr;
  const Vec<T> t = splat(runs.t[run]);
  const bool outside = runs.outside(run);
  const T* weights[K];
  for (int k = 0; k < K; ++k) weights[k] = p.weights[k] ? p.weights[k] + slot * channels : nullptr;

  for_each_vector<T>(width, [&](int64_t m, int64_t lanes) JAXOPS_INLINE_LAMBDA {
    Vec<T> g[K], sum{};
    taylor<K>(row + m, width, lanes, t, g);
    if constexpr (K > 1) {
      if (outside) g[0] += runs.overshoot(run) * g[1];
    }
    JAXOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      if (!weights[k]) continue;
      Vec<T> factor = dy || channels == 0 ? Vec<T>{} : splat(weights[k][0]);
      for (int64_t c = 0; dy && c < channels; ++c) {
        factor += weights[k][c] * load_first(dy + c * width + m, lanes);
      }
      sum += factor * (g[k] * static_cast<T>(k > 1 && outside ? 0 : kFactorial[k]));
    }
    store_first(out + m, sum, lanes);
  });
}

}  // namespace

template <Isa, class T>
void expand(const Problem<T>& p, T* out, const Pool& pool) {
  parallel_tiles(p, pool, [&](int64_t atom, int64_t first, int size) {
    if (p.mask) std::fill_n(out + first * p.width, size * p.width, T{});
    Runs<T> runs;
    runs.locate(p, first, size, /*share_lookups=*/false);
    with_orders(p.weights, runs.any_outside, [&](auto orders) {
      for (int run = 0; run < runs.count; ++run) {
        const int64_t slot = first + runs.begin[run];
        expand_slot<orders()>(p, runs, run, atom, slot, out + slot * p.width);
      }
    });
  });
}

template void expand<kIsa>(const Problem<float>&, float*, const Pool&);
template void expand<kIsa>(const Problem<double>&, double*, const Pool&);

}  // namespace jaxops::tabulate
