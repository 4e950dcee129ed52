// Spreads chunks of work over XLA's thread pool without ever waiting for a thread to start.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxops {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

class Pool {
 public:
  virtual int64_t threads() const = 0;
  virtual void schedule(std::function<void()> task) const = 0;

 protected:
  ~Pool() = default;
};

using ChunkFunction = void (*)(const void* body, int64_t chunk, int64_t worker);
void run_chunks(const Pool& pool, int64_t chunks, int64_t max_workers, ChunkFunction function,
                const void* body);

// Calls body(chunk, worker) once per chunk, and returns when all calls have. `worker` is below
// `max_workers` and belongs to one thread, so it can index scratch; results must not depend on it.
// Chunks start in order, but need not run at the same time. The body must not throw.
template <class Body>
void parallel_for(const Pool& pool, int64_t chunks, int64_t max_workers, const Body& body) {
  const ChunkFunction function = [](const void* erased, int64_t chunk, int64_t worker) {
    (*static_cast<const Body*>(erased))(chunk, worker);
  };
  run_chunks(pool, chunks, max_workers, function, &body);
}

// The threads that a piece of work may use, for passing down through a kernel.
struct Team {
  const Pool& pool;
  int64_t workers;

  Team only_if(bool worthwhile) const { return {pool, worthwhile ? workers : 1}; }

  template <class Body>
  void for_each(int64_t chunks, const Body& body) const {
    parallel_for(pool, chunks, workers, body);
  }
};

}  // namespace jaxops
