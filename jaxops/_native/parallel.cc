#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>

namespace jaxops {
namespace {

// Waking a sleeping thread costs tens of microseconds, so short waits are cheaper spun.
constexpr std::chrono::microseconds kSpinTime{200};

// The caller may itself be a pool thread, so waiting for queued helpers could deadlock. Instead
// everyone claims chunks from one counter, and the caller waits only for chunks that are running.
// A helper may start after the caller has returned: it finds nothing to claim, and leaves.
class Job {
 public:
  Job(int64_t chunks, ChunkFunction function, const void* body)
      : chunks_(chunks), function_(function), body_(body) {
    std::fegetenv(&environment_);
  }

  void work(int64_t worker) {
    for (int64_t chunk; (chunk = next_.fetch_add(1)) < chunks_;) {
      function_(body_, chunk, worker);
      if (finished_.fetch_add(1) + 1 == chunks_) {
        const std::lock_guard<std::mutex> lock(mutex_);
        all_finished_.notify_one();
      }
    }
  }

  // Flushes denormals as the caller does, or results would depend on who took a chunk.
  void help(int64_t worker) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment_);
    work(worker);
    std::fesetenv(&own);
  }

  void wait() {
    const auto done = [this] { return finished_.load() == chunks_; };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (done()) return;
    }
    std::unique_lock<std::mutex> lock(mutex_);
    all_finished_.wait(lock, done);
  }

 private:
  const int64_t chunks_;
  const ChunkFunction function_;
  const void* const body_;
  std::fenv_t environment_;
  std::atomic<int64_t> next_{0};
  std::atomic<int64_t> finished_{0};
  std::mutex mutex_;
  std::condition_variable all_finished_;
};

}  // namespace

void run_chunks(const Pool& pool, int64_t chunks, int64_t max_workers, ChunkFunction function,
                const void* body) {
  const int64_t wanted = std::min(chunks, max_workers);
  const int64_t workers = wanted > 1 ? std::min(wanted, pool.threads()) : 1;
  if (workers <= 1) {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) function(body, chunk, 0);
    return;
  }
  const auto job = std::make_shared<Job>(chunks, function, body);
  try {
    for (int64_t worker = 1; worker < workers; ++worker) {
      pool.schedule([job, worker] { job->help(worker); });
    }
  } catch (const std::bad_alloc&) {
    // Helpers that were scheduled already use `body`, so the job must finish, with fewer of them.
  }
  job->work(0);
  job->wait();
}

}  // namespace jaxops
