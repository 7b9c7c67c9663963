// A stand-in for libcuda, libcudart and cuBLAS. These are the parts that its files share.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "hooks.h"

namespace simgpu {

// In the order of COUNTERS in ../__init__.py, which says what each one counts.
enum Counter {
  kLaunch,
  kCaptured,
  kGraphLaunch,
  kGraphNodes,
  kSync,
  kHostToDevice,
  kDeviceToHost,
  kDeviceToDevice,
  kMalloc,
  kHostAlloc,
  kBegin,
  kInvalidated,
  kEscaped,
  kLoadInCapture,
  kOrphan,
  kTriton,
  kNumCounters
};
extern std::atomic<long> counters[kNumCounters];

constexpr int kMaxDevices = 2;
constexpr size_t kDeviceBytes = size_t{16} << 30;

// Guards streams, captures and allocations. It is never held while work runs, since that may need Python's lock.
extern std::recursive_mutex state_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Graph {
  std::vector<Work> work;
  size_t num_nodes = 0;
};

struct Capture {
  Graph graph;
  cudaStream_t origin;
  cudaStreamCaptureMode mode;
  unsigned long long id;
  std::thread::id thread;
  bool invalidated = false;
};

// For each stream of a capture, how many of its pieces of work come before some point of the graph.
using Progress = std::map<cudaStream_t, long>;

// device.cpp
int current_device();  // this thread's

// errors.cpp
cudaError_t report(cudaError_t error);  // keeps an error for cudaGetLastError, and returns it

// streams.cpp
CUstream_st& stream_of(cudaStream_t handle);
cudaError_t launch(cudaStream_t stream, Work work);  // `enqueue`, counted as a launch or as a graph's node
void count_wait(CUstream_st& stream, long position);
cudaError_t wait_for_stream(cudaStream_t stream);
cudaError_t wait_for_device();

// capture.cpp
bool any_capture();
bool thread_is_capturing();
cudaError_t invalidate(Capture& capture, const char* cause, cudaError_t error = cudaErrorStreamCaptureUnsupported);
cudaError_t invalidate_all(const char* cause);
cudaError_t check_unsafe_call(const char* name);
cudaError_t add_to_capture(cudaStream_t stream, Work work);
cudaError_t wait_in_capture(cudaStream_t stream, const CUevent_st& event);

// kernels.cpp
cudaError_t launch_for_op(cudaStream_t stream, Work work = nullptr);

}  // namespace simgpu

// CUDA's headers leave the types behind its handles undefined.

// A position in a stream is the number of pieces of work that it had been given by then.
struct CUstream_st {
  std::deque<simgpu::Work> held;  // given, but not yet run
  long given = 0;
  long known_done = 0;  // the host has learned, by a wait or a query, that the work up to here is complete
  std::shared_ptr<simgpu::Capture> capture;
  simgpu::Progress progress;

  long done() const { return given - held.size(); }
};

struct CUevent_st {
  CUstream_st* stream = nullptr;  // null until the event is recorded
  long position = 0;
  std::weak_ptr<simgpu::Capture> capture;  // the capture that it was recorded in, while that lasts
  simgpu::Progress progress;
};
