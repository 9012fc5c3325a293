// Which devices there are, and which one is current. There are no streams, so nothing waits.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace simulation {

constexpr int kMostDevices = 2;

inline thread_local c10::DeviceIndex current_index = 0;

inline c10::Device current_device() { return {c10::kCUDA, current_index}; }

// Ray sets the variable after a worker has started, so it is read at each call.
inline int device_count() {
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (variable == nullptr) return kMostDevices;
  std::string_view listed(variable);
  int count = listed.empty() ? 0 : 1 + std::ranges::count(listed, ',');
  return std::min(count, kMostDevices);
}

// Torch switches devices through this. Autograd also starts one thread for each that it counts.
struct DeviceGuard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return current_device(); }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return getDefaultStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }

  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

}  // namespace simulation

namespace at {

// ATen looks this up by its name, to learn whether there is CUDA at all.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isAvailable() const override { return deviceCount() != 0; }
  DeviceIndex deviceCount() const override { return simulation::device_count(); }
  DeviceIndex getCurrentDevice() const override { return simulation::current_index; }

  // Kernels run on the CPU, and so draw from its generator.
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return detail::getDefaultCPUGenerator();
  }
};

}  // namespace at
