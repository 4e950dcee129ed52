// Walks the recurrence back, turning the saved gates into dz, the gradient before the activations.
#include "activations.h"
#include "lstm_gradients.h"

namespace jaxops {
namespace {

// `dout` is the gradient of o * tanh(c), which is written to `out` unless that is null.
// `dc` becomes the gradient of the previous c. The next step's data lies `ahead` rows away.
template <class T>
void differentiate_gates(T* gates, const T* previous_c, int64_t width, const T* dout, T* dc, T* out,
                         int64_t ahead) {
  for (int64_t j = 0; j < width; j += kLanes<T>) {
    const int64_t count = width - j;
    for (int gate = 0; gate < 4; ++gate) prefetch(gates + gate * width + j, ahead * 4 * width);
    prefetch(previous_c + j, ahead * width);
    const Vec<T> i = load_first(gates + j, count);
    const Vec<T> f = load_first(gates + width + j, count);
    const Vec<T> o = load_first(gates + 2 * width + j, count);
    const Vec<T> g = load_first(gates + 3 * width + j, count);
    const Vec<T> c = load_first(previous_c + j, count);
    const Vec<T> u = tanh<T>(f * c + i * g);
    const Vec<T> p = load_first(dout + j, count);
    const Vec<T> q = load_first(dc + j, count) + p * o * (1 - u * u);
    store_first(gates + j, q * g * i * (1 - i), count);
    store_first(gates + width + j, q * c * f * (1 - f), count);
    store_first(gates + 2 * width + j, p * u * o * (1 - o), count);
    store_first(gates + 3 * width + j, q * i * (1 - g * g), count);
    store(dc + j, q * f);
    if (out) store(out + j, o * u);
  }
}

template <class T>
struct TransposedWeights {
  Matrix<T> recurrent, projection;
};

template <class T>
class GroupBackward {
 public:
  GroupBackward(const LstmBackward<T>& lstm, const BackwardPlan<T>& plan,
                const TransposedWeights<T>& weights, const Group& group, Team team)
      : lstm_(lstm), plan_(plan), weights_(weights), group_(group), team_(team) {}

  void run() const {
    for (const auto [n, slot] : group_) {
      copy_row(row_of(lstm_.dh, n, lstm_.outputs), plan_.dh[slot], lstm_.outputs);
      copy_row(row_of(lstm_.dc, n, lstm_.hidden), plan_.dc[slot], lstm_.hidden);
    }
    for (int64_t k = lstm_.steps - 1; k >= 0; --k) step(lstm_.time(k));
    for (const auto [n, slot] : group_) {
      if (lstm_.dh0) copy_row(plan_.dh[slot], lstm_.dh0 + n * lstm_.outputs, lstm_.outputs);
      if (lstm_.dc0) copy_row(plan_.dc[slot], lstm_.dc0 + n * lstm_.hidden, lstm_.hidden);
    }
  }

 private:
  void step(int64_t t) const {
    Member active[kMaxGroupRows];
    Row<T> rows[kMaxGroupRows];
    int64_t count = 0;
    for (const auto [n, slot] : group_) {
      if (!lstm_.is_valid(n, t)) continue;
      if (lstm_.resets_after(n, t)) reset(slot);
      if (lstm_.dy) add_dy(n, t, plan_.dh[slot]);
      if (lstm_.projected) {
        copy_row(plan_.dh[slot], plan_.every_dh[lstm_.saved_position(n, t)], lstm_.outputs);
        rows[count] = {plan_.dh[slot], nullptr, plan_.dunprojected[slot]};
      }
      active[count++] = {n, slot};
    }
    if (lstm_.projected) multiply(team_, rows, count, weights_.projection);

    for (int64_t i = 0; i < count; ++i) {
      const auto [n, slot] = active[i];
      const int64_t at = lstm_.saved_position(n, t);
      T* dz = lstm_.dz + at * lstm_.gates();
      differentiate_gates(dz, lstm_.saved_c + at * lstm_.hidden, lstm_.hidden,
                          lstm_.projected ? plan_.dunprojected[slot] : plan_.dh[slot],
                          plan_.dc[slot], lstm_.projected ? plan_.every_unprojected[at] : nullptr,
                          lstm_.saved_position(0, -lstm_.direction()));
      rows[i] = {dz, nullptr, plan_.dh[slot]};
    }
    multiply(team_, rows, count, weights_.recurrent, {1, t % 2 == 1});

    for (int64_t i = 0; i < count; ++i) {
      if (lstm_.resets_before(active[i].n, t)) reset(active[i].slot);
    }
  }

  void add_dy(int64_t n, int64_t t, T* dh) const {
    const int64_t width = lstm_.outputs;
    const T* dy = lstm_.dy + lstm_.position(n, t) * width;
    for (int64_t j = 0; j < width; j += kLanes<T>) {
      prefetch(dy + j, lstm_.position(0, -lstm_.direction()) * width);
      store(dh + j, load_first(dh + j, width - j) + load_first(dy + j, width - j));
    }
  }

  void reset(int64_t slot) const {
    zero_row(plan_.dh[slot], lstm_.outputs);
    zero_row(plan_.dc[slot], lstm_.hidden);
  }

  const LstmBackward<T>& lstm_;
  const BackwardPlan<T>& plan_;
  const TransposedWeights<T>& weights_;
  const Group& group_;
  Team team_;
};

}  // namespace

template <Isa, class T>
void lstm_backward(const LstmBackward<T>& lstm, Team team, void* scratch) {
  Arena arena(scratch);
  const BackwardPlan<T> plan(lstm, team.workers, arena);
  const TransposedWeights<T> weights{
      pack_transposed(team, lstm.w + lstm.inputs * lstm.gates(), lstm.gates(), lstm.outputs,
                      plan.recurrent_weights),
      pack_transposed(team, lstm.projection, lstm.outputs, lstm.projected * lstm.hidden,
                      plan.projection)};
  for_each_group(lstm, plan, plan.ranking, team, [&](const Group& group, Team inner) {
    GroupBackward<T>(lstm, plan, weights, group, inner).run();
  });
  finish_gradients(lstm, plan, team);
}

template void lstm_backward<kIsa>(const LstmBackward<float>&, Team, void*);
template void lstm_backward<kIsa>(const LstmBackward<double>&, Team, void*);

}  // namespace jaxops
