// Streams and events: when work runs, and when the host waits for it.
//
// CUDA lets work run at any time between its launch and the host's wait for it. The simulator offers both extremes:
// at once, or, while it lags, only when a wait needs it. No stream waits for another unless an event says so, which
// is true of torch's streams, since it makes them with cudaStreamNonBlocking.
#include <algorithm>

#include "driver.h"

using namespace simgpu;

std::atomic<long> simgpu::counters[kNumCounters];
std::recursive_mutex simgpu::state_mutex;

namespace {

CUstream_st default_streams[kMaxDevices];
std::vector<CUstream_st*> streams = {&default_streams[0], &default_streams[1]};
bool lagging = false;

// Runs held work up to a position, and returns its first error.
cudaError_t run_until(CUstream_st& stream, long position) {
  cudaError_t first_error = cudaSuccess;
  while (true) {
    Work work;
    {
      Lock lock(state_mutex);
      if (stream.done() >= position) return first_error;
      work = std::move(stream.held.front());
      stream.held.pop_front();
    }
    cudaError_t error = work ? work() : cudaSuccess;
    if (first_error == cudaSuccess) first_error = error;
  }
}

cudaError_t run_everything() {
  std::unique_lock lock(state_mutex);
  auto all = streams;
  lock.unlock();
  cudaError_t first_error = cudaSuccess;
  for (auto* stream : all) {
    cudaError_t error = run_until(*stream, stream->given);
    if (first_error == cudaSuccess) first_error = error;
  }
  return first_error;
}

cudaError_t wait_until(CUstream_st& stream, long position) {
  count_wait(stream, position);
  return report(run_until(stream, position));
}

cudaError_t query(CUstream_st& stream, long position) {
  Lock lock(state_mutex);
  if (stream.done() < position) return cudaErrorNotReady;
  stream.known_done = std::max(stream.known_done, position);
  return cudaSuccess;
}

// An event that was recorded in a capture stands for nodes of a graph, so it has no status to ask for.
cudaError_t check_event_call(cudaEvent_t event, const char* name) {
  if (auto capture = event->capture.lock()) return invalidate(*capture, name, cudaErrorCapturedEvent);
  return check_unsafe_call(name);
}

}  // namespace

CUstream_st& simgpu::stream_of(cudaStream_t handle) {
  bool is_default = handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? default_streams[current_device()] : *handle;
}

cudaError_t simgpu::enqueue(cudaStream_t handle, Work work) {
  {
    Lock lock(state_mutex);
    auto& stream = stream_of(handle);
    if (stream.capture) return add_to_capture(handle, std::move(work));
    stream.given++;
    if (lagging) {
      stream.held.push_back(std::move(work));
      return cudaSuccess;
    }
  }
  return work ? report(work()) : cudaSuccess;
}

cudaError_t simgpu::launch(cudaStream_t handle, Work work) {
  {
    Lock lock(state_mutex);
    if (auto capture = stream_of(handle).capture) {
      capture->graph.num_nodes++;
      counters[kCaptured]++;
    } else {
      counters[kLaunch]++;
      counters[kEscaped] += thread_is_capturing();
    }
  }
  return enqueue(handle, std::move(work));
}

// A wait counts if a slow device could make it block: that is, unless the host already knows that the work is done.
void simgpu::count_wait(CUstream_st& stream, long position) {
  Lock lock(state_mutex);
  if (position <= stream.known_done) return;
  counters[kSync]++;
  stream.known_done = position;
}

cudaError_t simgpu::wait_for_stream(cudaStream_t handle) {
  auto& stream = stream_of(handle);
  return wait_until(stream, stream.given);
}

cudaError_t simgpu::wait_for_device() {
  {
    Lock lock(state_mutex);
    bool could_block = false;
    for (auto* stream : streams) {
      could_block |= stream->known_done < stream->given;
      stream->known_done = stream->given;
    }
    counters[kSync] += could_block;
  }
  return report(run_everything());
}

extern "C" long simgpu_counter(int index) { return counters[index]; }

extern "C" bool simgpu_is_lagging() { return lagging; }

extern "C" cudaError_t simgpu_set_lagging(bool on) {
  lagging = on;
  return on ? cudaSuccess : run_everything();
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  Lock lock(state_mutex);
  *stream = streams.emplace_back(new CUstream_st);  // never freed, so that events may point to it
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

// Captured work does not run, so the host may neither wait for it nor ask about it.
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  if (auto capture = stream_of(handle).capture) return invalidate(*capture, "cudaStreamSynchronize");
  if (auto error = check_unsafe_call("cudaStreamSynchronize")) return error;
  return wait_for_stream(handle);
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  auto& stream = stream_of(handle);
  if (auto capture = stream.capture) return invalidate(*capture, "cudaStreamQuery");
  return query(stream, stream.given);
}

// The device includes every capturing stream, whatever its thread and mode. Two devices count as one here.
cudaError_t cudaDeviceSynchronize() {
  if (auto error = invalidate_all("cudaDeviceSynchronize")) return error;
  return wait_for_device();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Lock lock(state_mutex);
  auto& stream = stream_of(handle);
  *event = {&stream, stream.given, stream.capture, stream.progress};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (flags != cudaEventRecordDefault) return report(cudaErrorNotSupported);
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (auto error = check_event_call(event, "cudaEventQuery")) return error;
  return event->stream ? query(*event->stream, event->position) : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (auto error = check_event_call(event, "cudaEventSynchronize")) return error;
  return event->stream ? wait_until(*event->stream, event->position) : cudaSuccess;
}

// There is no clock. Autotuners repeat a kernel until a time budget is spent, so a long time keeps them short.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1000;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  if (!event->stream) return cudaSuccess;
  if (stream_of(handle).capture || !event->capture.expired()) return wait_in_capture(handle, *event);
  return enqueue(handle, [other = event->stream, position = event->position] { return run_until(*other, position); });
}
