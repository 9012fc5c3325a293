// Registers the parts with torch, and gives Python its handles.
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "kernels.h"

namespace c10 {
C10_REGISTER_GUARD_IMPL(CUDA, simulation::DeviceGuard);
REGISTER_ALLOCATOR(kCUDA, &simulation::allocator);
}  // namespace c10

namespace at {
REGISTER_CUDA_HOOKS(CUDAHooks);
}

using namespace simulation;

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", simulation::empty);
  library.impl("empty_strided", simulation::empty_strided);
  library.impl("copy_", simulation::copy);
  library.impl("resize_", simulation::resize);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("set_.source_Storage", view_whole_storage);
  library.impl("set_.source_Storage_storage_offset", view_storage);

  // A view has to share its memory, which a copy to the CPU would not.
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

static void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* arguments) {
  at::native::cpu_fallback(op, arguments);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_cpu>());
}

extern "C" {
int count_devices() { return device_count(); }
int get_device() { return current_index; }
void set_device(int index) { current_index = index; }

size_t allocated_bytes(int index) { return heaps[index].allocated; }
size_t reserved_bytes(int index) { return heaps[index].reserved; }
size_t peak_bytes(int index) { return heaps[index].peak; }
void reset_peak(int index) { heaps[index].peak = heaps[index].allocated; }

void empty_cache() {
  std::lock_guard held(heaps_lock);
  for (int index = 0; index < kMostDevices; ++index) heaps[index].release_free_segments();
}

void set_capacity(size_t bytes) { capacity = bytes; }
void set_fraction(double share) { allowed = share < 1 ? share * capacity : 0; }
void set_silent(bool value) { is_silent = value; }
}
