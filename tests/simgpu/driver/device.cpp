// What the devices say of themselves. Each is an H100 with less memory, but for what SIMGPU_CARD changes.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "driver.h"

using namespace simgpu;

namespace {

constexpr int kMaxThreadsPerBlock = 1024;
constexpr int kRegistersPerThread = 32;
constexpr int kBlocksPerMultiprocessor = 2;

int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

// By compute capability, the most shared memory for one block. From the CUDA Programming Guide's specifications.
const std::map<int, int> shared_bytes = {{75, 65536},  {80, 166912}, {86, 101376},
                                         {89, 101376}, {90, 232448}, {120, 101376}};
const int kCapability = setting("SIMGPU_CARD", 90);
const int kMaxSharedBytes = shared_bytes.at(kCapability);

thread_local int device_in_use = 0;
int contexts[kMaxDevices];

const std::map<cudaDeviceAttr, int> attributes = {
    {cudaDevAttrComputeCapabilityMajor, kCapability / 10},
    {cudaDevAttrComputeCapabilityMinor, kCapability % 10},
    {cudaDevAttrMemoryPoolsSupported, 1},
    {cudaDevAttrMultiProcessorCount, 132},
    {cudaDevAttrWarpSize, 32},
    {cudaDevAttrMaxThreadsPerBlock, kMaxThreadsPerBlock},
    {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
    {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
    {cudaDevAttrMaxBlockDimX, 1024},
    {cudaDevAttrMaxBlockDimY, 1024},
    {cudaDevAttrMaxBlockDimZ, 64},
    {cudaDevAttrMaxGridDimX, INT32_MAX},
    {cudaDevAttrMaxGridDimY, 65535},
    {cudaDevAttrMaxGridDimZ, 65535},
    {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
    {cudaDevAttrMaxSharedMemoryPerBlockOptin, kMaxSharedBytes},
    {cudaDevAttrMaxSharedMemoryPerMultiprocessor, kMaxSharedBytes + 1024},
    {cudaDevAttrMaxRegistersPerBlock, 65536},
    {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
    {cudaDevAttrTotalConstantMemory, 65536},
    {cudaDevAttrClockRate, 1980000},
    {cudaDevAttrMemoryClockRate, 2619000},
    {cudaDevAttrGlobalMemoryBusWidth, 5120},
    {cudaDevAttrL2CacheSize, 65536},  // small, since Inductor's autotuner fills this much before each trial
    {cudaDevAttrUnifiedAddressing, 1},
};

int attribute(cudaDeviceAttr name) {
  auto found = attributes.find(name);
  return found == attributes.end() ? 0 : found->second;
}

int num_devices() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && visible[0] != '0') return 0;
  return std::min(setting("SIMGPU_DEVICES", 1), kMaxDevices);
}

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(&contexts[device]); }

// Most calls here only hand back one value.
template <typename Result = cudaError_t, typename T, typename Value>
Result answer(T* place, Value value) {
  *place = value;
  return Result{};
}

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) {
  *count = num_devices();
  return *count ? cudaSuccess : report(cudaErrorNoDevice);
}

int simgpu::current_device() { return device_in_use; }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= num_devices()) return report(cudaErrorInvalidDevice);
  device_in_use = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) { return answer(device, device_in_use); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) { return answer(value, attribute(name)); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  strcpy(properties->name, kCapability == 90 ? "NVIDIA H100 (simulated)" : "NVIDIA GPU (simulated)");
  properties->major = attribute(cudaDevAttrComputeCapabilityMajor);
  properties->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  properties->totalGlobalMem = kDeviceBytes;
  properties->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  properties->warpSize = attribute(cudaDevAttrWarpSize);
  properties->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  properties->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  properties->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxBlockDimX + axis));
    properties->maxGridSize[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxGridDimX + axis));
  }
  properties->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  properties->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  properties->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  properties->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  properties->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  properties->totalConstMem = attribute(cudaDevAttrTotalConstantMemory);
  properties->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  properties->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  properties->unifiedAddressing = attribute(cudaDevAttrUnifiedAddressing);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* function, const void*) {
  *function = {};
  function->maxThreadsPerBlock = kMaxThreadsPerBlock;
  function->numRegs = kRegistersPerThread;
  function->ptxVersion = function->binaryVersion = kCapability;
  function->maxDynamicSharedSizeBytes = kMaxSharedBytes;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, kBlocksPerMultiprocessor);
}

// torch looks up many driver functions at once and needs each to exist, so a missing one fails only when it is called.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(not_supported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice* device, int index) { return answer<CUresult>(device, index); }
CUresult cuDeviceGetCount(int* count) { return answer<CUresult>(count, num_devices()); }
CUresult cuDriverGetVersion(int* version) { return answer<CUresult>(version, CUDART_VERSION); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer<CUresult>(device, device_in_use); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer<CUresult>(context, context_of(device_in_use)); }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return answer<CUresult>(context, context_of(device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

// The two APIs number their attributes alike.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) {
  return answer<CUresult>(value, attribute(static_cast<cudaDeviceAttr>(name)));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction) {
  *value = 0;
  if (name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = kMaxThreadsPerBlock;
  if (name == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = kRegistersPerThread;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  return answer<CUresult>(blocks, kBlocksPerMultiprocessor);
}
