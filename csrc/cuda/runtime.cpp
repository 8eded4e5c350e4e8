#include "cuda/runtime.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <map>
#include <set>

#include "cuda/pool_launch.h"

// The caches in this file rely on the GIL, which the binding holds throughout a CUDA call.
namespace bnext::cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

std::string dotted(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

// Under MPS a process may have fewer SMs than the device reports. Old drivers cannot say.
bool may_run_under_mps(int device) {
  const auto mps_enabled = cudaDeviceAttr(133);  // named since CUDA 12.3
  int enabled = 1;
  if (cudaDeviceGetAttribute(&enabled, mps_enabled, device) != cudaSuccess) cudaGetLastError();
  return enabled;
}

void raise_kernel_limits(const void* kernel, int device, const Limits& limits) {
  static std::set<std::pair<const void*, int>> done;
  if (done.count({kernel, device})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             limits.shared_per_block));
  if (limits.max_cluster > 1) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
  done.insert({kernel, device});
}

Limits read_limits(int device) {
  const auto probe =
      reinterpret_cast<const void*>(find_kernel<Forward, DType::f32>(Variant::plain, false));
  cudaFuncAttributes compiled;
  const cudaError_t status = cudaFuncGetAttributes(&compiled, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion ||
      status == cudaErrorInvalidDeviceFunction || status == cudaErrorJitCompilerNotFound ||
      status == cudaErrorJitCompilationDisabled) {
    cudaGetLastError();
    const std::string card = std::to_string(attribute(cudaDevAttrComputeCapabilityMajor, device)) +
                             "." +
                             std::to_string(attribute(cudaDevAttrComputeCapabilityMinor, device));
    throw Unavailable("bnext's CUDA kernels were built for " BNEXT_CUDA_ARCHITECTURES
                      " and do not load on this card. Reinstall bnext with TORCH_CUDA_ARCH_LIST=" +
                      card + " (7.5 is the oldest supported)");
  }
  check(status);

  Limits limits{};
  limits.sm_count = attribute(cudaDevAttrMultiProcessorCount, device);
  limits.shared_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  limits.shared_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  limits.l2_bytes = attribute(cudaDevAttrL2CacheSize, device);
  limits.cooperative =
      attribute(cudaDevAttrCooperativeLaunch, device) && !may_run_under_mps(device);
  limits.max_threads = max_block_threads;
  limits.max_cluster = 1;
  // Graphs capture such launches from CUDA 12.3 on.
  int driver = 0;
  check(cudaDriverGetVersion(&driver));
  limits.starts_early = compiled.ptxVersion >= 90 && std::min(driver, CUDART_VERSION) >= 12030;
  // Code compiled from an older architecture's PTX has no cluster barrier.
  if (compiled.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch, device)) {
    limits.max_cluster = 16;
    raise_kernel_limits(probe, device, limits);
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(limits.max_cluster);
    config.blockDim = dim3(max_block_threads);
    config.dynamicSmemBytes = limits.shared_per_block;
    int largest = 0;
    if (cudaOccupancyMaxPotentialClusterSize(&largest, probe, &config) != cudaSuccess)
      cudaGetLastError();
    limits.max_cluster = std::clamp(largest, 1, limits.max_cluster);
  }
  return limits;
}

}  // namespace

std::vector<std::string> architectures() { return {BNEXT_CUDA_ARCHITECTURE_NAMES}; }

bool is_emulated() { return false; }

int current_device() {
  int device = 0;
  const cudaError_t status = cudaGetDevice(&device);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorNoDevice) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0 || status == cudaErrorNoDevice) throw Unavailable("no NVIDIA GPU was found");
    throw Unavailable(
        "bnext was built with CUDA " + dotted(CUDART_VERSION) + ", but the driver supports only " +
        dotted(driver) +
        ". Update the driver, or reinstall bnext with an nvcc of the driver's version");
  }
  check(status);
  return device;
}

const Limits& require_kernels(int device) {
  static std::map<int, Limits> known;
  const auto found = known.find(device);
  return found != known.end() ? found->second : known[device] = read_limits(device);
}

template <class Argument>
bool launch_kernel(void (*kernel)(Argument), const Argument& argument, const Grid& grid,
                   const Context& context) {
  const auto function = reinterpret_cast<const void*>(kernel);
  const Limits& limits = require_kernels(context.device);
  raise_kernel_limits(function, context.device, limits);

  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = attributes;
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (grid.schedule == Schedule::cluster)
    add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(grid.team), 1, 1};
  if (grid.schedule == Schedule::grid) add(cudaLaunchAttributeCooperative).cooperative = 1;
  if (limits.starts_early && grid.schedule != Schedule::grid)
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  void* parameters[] = {const_cast<Argument*>(&argument)};
  const cudaError_t status = cudaLaunchKernelExC(&config, function, parameters);
  if (status == cudaErrorCooperativeLaunchTooLarge || status == cudaErrorInvalidClusterSize) {
    cudaGetLastError();
    return false;
  }
  check(status);
  return true;
}

template bool launch_kernel(Kernel<Forward>, const Arguments<Forward>&, const Grid&,
                            const Context&);
template bool launch_kernel(Kernel<Backward>, const Arguments<Backward>&, const Grid&,
                            const Context&);
template bool launch_kernel(PoolKernel, const PoolLaunch&, const Grid&, const Context&);
template bool launch_kernel(Transposer, const Tiles&, const Grid&, const Context&);

void copy_on_device(void* to, const void* from, int64_t bytes, const Context& context) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice,
                        static_cast<cudaStream_t>(context.stream)));
}

}  // namespace bnext::cuda
