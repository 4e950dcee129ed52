// Prints the float32 GFLOP/s of independent fused multiply-adds on two threads at once.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Vec __attribute__((vector_size(4 * kLanes)));

constexpr int kChains = 12;
constexpr long kRounds = 5'000'000;
volatile float opaque = 0.5f;

void multiply_add() {
  const Vec factor = Vec{} + opaque;
  Vec chains[kChains];
  for (Vec& chain : chains) chain = Vec{} + opaque;
  for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vec& chain : chains) chain = chain * factor + factor;
  }
  for (const Vec& chain : chains) opaque = chain[0] / 2;
}

int main() {
  double best = 0;
  for (int attempt = 0; attempt < 20; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::thread other(multiply_add);
    multiply_add();
    other.join();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2 * 2e-9 * kLanes * kChains * kRounds / time.count());
  }
  std::printf("%f\n", best);
}
