// Device memory, pinned memory and copies. Device memory is host memory whose addresses are never used twice, so
// that any use of a freed allocation is seen.
#include <cuda.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <utility>

#include "driver.h"

using namespace simgpu;

namespace {

struct Allocation {
  size_t bytes;
  cudaMemoryType type;
  int device;
};

constexpr size_t kGranule = size_t{2} << 20;
constexpr size_t kAddressSpace = size_t{1} << 44;

std::map<const char*, Allocation> allocations;
size_t bytes_used[kMaxDevices] = {};
char* space_start = nullptr;
char* next_address = nullptr;

cudaMemoryType type_of(const void* address, size_t bytes = 1) {
  Lock lock(state_mutex);
  auto start = static_cast<const char*>(address);
  auto after = allocations.upper_bound(start);
  if (after == allocations.begin()) return cudaMemoryTypeUnregistered;
  auto [base, allocation] = *std::prev(after);
  const char* end = base + allocation.bytes;
  for (; end < start + bytes && after != allocations.end() && after->first == end; after++) {
    end += after->second.bytes;  // pages that were mapped side by side
  }
  return start + bytes <= end ? allocation.type : cudaMemoryTypeUnregistered;
}

bool is_pageable(const void* address) {
  Lock lock(state_mutex);
  return address < space_start || address >= next_address;
}

// Addresses with no memory behind them yet, or null.
char* reserve(size_t bytes) {
  Lock lock(state_mutex);
  if (!space_start) {
    void* space = mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (space == MAP_FAILED) return nullptr;
    space_start = next_address = static_cast<char*>(space);
  }
  size_t span = (bytes / kGranule + 2) * kGranule;  // with a gap that nothing may touch
  if (next_address + span > space_start + kAddressSpace) return nullptr;
  return std::exchange(next_address, next_address + span);
}

bool map(char* address, size_t bytes, cudaMemoryType type) {
  Lock lock(state_mutex);
  bool fits = type != cudaMemoryTypeDevice || bytes <= kDeviceBytes - bytes_used[current_device()];
  if (!address || !fits || mprotect(address, bytes, PROT_READ | PROT_WRITE)) return false;
  allocations[address] = {bytes, type, current_device()};
  if (type == cudaMemoryTypeDevice) bytes_used[current_device()] += bytes;
  return true;
}

// Returns the size of what was mapped at this address, or 0.
size_t unmap(void* address) {
  Lock lock(state_mutex);
  auto entry = allocations.extract(static_cast<char*>(address));
  if (!entry) return 0;
  auto [bytes, type, device] = entry.mapped();
  if (type == cudaMemoryTypeDevice) bytes_used[device] -= bytes;
  madvise(address, bytes, MADV_DONTNEED);
  mprotect(address, bytes, PROT_NONE);
  return std::max<size_t>(bytes, 1);
}

cudaError_t allocate(void** address, size_t bytes, cudaMemoryType type) {
  char* start = reserve(bytes);
  if (!map(start, bytes, type)) return report(cudaErrorMemoryAllocation);
  counters[type == cudaMemoryTypeDevice ? kMalloc : kHostAlloc]++;
  *address = start;
  return cudaSuccess;
}

// Freeing waits for the device, so work that was launched earlier still finds its memory.
cudaError_t release(void* address, const char* name) {
  if (!address) return cudaSuccess;
  if (auto error = check_unsafe_call(name)) return error;
  if (auto error = wait_for_device()) return error;
  return unmap(address) ? cudaSuccess : report(cudaErrorInvalidValue);
}

cudaError_t check_address(const void* address, size_t bytes) {
  if (is_pageable(address) || device_can_access(address, bytes)) return cudaSuccess;
  fprintf(stderr, "[simgpu] a copy or a fill touches freed memory\n");
  return cudaErrorIllegalAddress;
}

cudaError_t copy(void* to, const void* from, size_t bytes) {
  if (auto error = check_address(to, bytes)) return error;
  if (auto error = check_address(from, bytes)) return error;
  memmove(to, from, bytes);
  return cudaSuccess;
}

// The driver first copies pageable memory to a buffer of its own, so the caller may change it at once. It may or may
// not wait for the stream before that. Assume the worst of each: count a wait, but leave held work held.
cudaError_t copy_from_pageable(void* to, const void* from, size_t bytes, cudaStream_t handle) {
  auto start = static_cast<const char*>(from);
  auto staged = std::make_shared<std::vector<char>>(start, start + bytes);
  cudaError_t error = launch(handle, [to, staged] { return copy(to, staged->data(), staged->size()); });
  auto& stream = stream_of(handle);
  count_wait(stream, stream.given);
  return error;
}

}  // namespace

bool simgpu::device_can_access(const void* address, size_t bytes) {
  return type_of(address, bytes) != cudaMemoryTypeUnregistered;
}

extern "C" bool simgpu_device_can_access(const void* address, size_t bytes) {
  return device_can_access(address, bytes);
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (auto error = check_unsafe_call("cudaMalloc")) return error;
  return allocate(address, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  if (auto error = check_unsafe_call("cudaHostAlloc")) return error;
  return allocate(address, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* address) { return release(address, "cudaFree"); }

cudaError_t cudaFreeHost(void* address) { return release(address, "cudaFreeHost"); }

// For torch's `backend:cudaMallocAsync`. A graph's own allocations are not simulated.

cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t stream) {
  if (stream_of(stream).capture) return report(cudaErrorNotSupported);
  return allocate(address, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  return enqueue(stream, [address] { return unmap(address) ? cudaSuccess : cudaErrorInvalidValue; });
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr, void* value) {
  *static_cast<uint64_t*>(value) = bytes_used[current_device()];
  return cudaSuccess;
}

// For torch's `expandable_segments`, which maps pages into a range of addresses as it needs them.

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  *address = reinterpret_cast<CUdeviceptr>(reserve(bytes));
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t, const CUmemAllocationProp*, unsigned long long) {
  static std::atomic<CUmemGenericAllocationHandle> last;
  *handle = ++last;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return map(reinterpret_cast<char*>(address), bytes, cudaMemoryTypeDevice) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  for (size_t done = 0, page; done < bytes; done += page) {
    page = unmap(reinterpret_cast<void*>(address + done));
    if (!page) return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = kDeviceBytes - bytes_used[current_device()];
  *total = kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  bool to_device = type_of(to) == cudaMemoryTypeDevice;
  bool from_device = type_of(from) == cudaMemoryTypeDevice;
  if (to_device && from_device) {
    counters[kDeviceToDevice]++;
    if (OpScope::active()) return launch_for_op(stream);
  } else {
    counters[to_device ? kHostToDevice : kDeviceToHost]++;
  }

  // Device and pinned memory are read when the copy runs. A graph keeps only addresses, of any kind of memory.
  Work work = [=] { return copy(to, from, bytes); };
  if (stream_of(stream).capture) return launch(stream, work);
  if (is_pageable(from)) return copy_from_pageable(to, from, bytes, stream);
  if (auto error = launch(stream, work)) return error;
  return is_pageable(to) ? wait_for_stream(stream) : cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (auto error = check_unsafe_call("cudaMemcpy")) return error;
  if (auto error = cudaMemcpyAsync(to, from, bytes, kind, nullptr)) return error;
  return wait_for_stream(nullptr);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  if (OpScope::active()) return launch_for_op(stream);
  return launch(stream, [=] {
    if (auto error = check_address(address, bytes)) return error;
    memset(address, value, bytes);
    return cudaSuccess;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  attributes->type = type_of(address);
  if (attributes->type != cudaMemoryTypeUnregistered) attributes->devicePointer = const_cast<void*>(address);
  return cudaSuccess;
}

// Launchers ask this of each tensor, and so refuse one in pageable memory.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  if (!device_can_access(reinterpret_cast<void*>(address), 0)) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(value) = address;
  return CUDA_SUCCESS;
}

// Unlike the call for one attribute, this one answers null for an address that it does not know.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr address) {
  for (unsigned i = 0; i < count; i++) {
    CUresult error = cuPointerGetAttribute(values[i], attributes[i], address);
    if (error == CUDA_ERROR_NOT_SUPPORTED) return error;
    if (error) *static_cast<CUdeviceptr*>(values[i]) = 0;
  }
  return CUDA_SUCCESS;
}
