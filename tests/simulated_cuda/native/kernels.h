// The few operators that have to know where a tensor's memory comes from. Torch's CPU fallback
// builds all others from these: it copies the inputs to the CPU, and the results back.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>

#include "allocator.h"

namespace simulation {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kOnCuda(c10::DispatchKey::CUDA);

inline Tensor empty(IntArrayRef shape, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<at::Device> device, optional<bool>,
                    optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(shape, &allocator, kOnCuda, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(IntArrayRef shape, IntArrayRef strides, optional<at::ScalarType> dtype,
                            optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(shape, strides, &allocator, kOnCuda,
                                           c10::dtype_or_default(dtype));
}

// The same memory, as a tensor that the CPU's kernels accept.
inline Tensor seen_from_cpu(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

inline Tensor& copy(Tensor& target, const Tensor& source, bool) {
  if (target.numel() != 0) seen_from_cpu(target).copy_(seen_from_cpu(source));
  return target;
}

// Give a tensor's storage room for the shape that the tensor has now.
inline void make_room(const Tensor& tensor) {
  const at::Storage& storage = tensor.storage();
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                   tensor.itemsize(), tensor.storage_offset());
  if (needed <= storage.nbytes()) return;
  c10::DeviceGuard on(tensor.device());
  c10::DataPtr larger = allocator.allocate(needed);
  if (storage.nbytes() != 0) std::memcpy(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(needed);
}

inline const Tensor& resize(const Tensor& tensor, IntArrayRef shape, optional<at::MemoryFormat>) {
  if (tensor.sizes() != shape) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  make_room(tensor);
  return tensor;
}

// How the fallback writes a result into an `out=` argument.
inline Tensor resize_and_copy(const Tensor& source, const Tensor& target) {
  Tensor resized = resize(target, source.sizes(), std::nullopt);
  return copy(resized, source, false);
}

inline Tensor& view_storage(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef shape,
                            IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "A tensor on ", tensor.device(),
              " cannot view a storage on ", storage.device());
  at::TensorImpl* parts = tensor.unsafeGetTensorImpl();
  parts->set_storage_keep_dtype(std::move(storage));
  parts->set_storage_offset(offset);
  if (strides.data() == nullptr) {
    parts->set_sizes_contiguous(shape);
  } else {
    parts->set_sizes_and_strides(shape, strides);
  }
  make_room(tensor);
  return tensor;
}

inline Tensor& view_whole_storage(Tensor& tensor, at::Storage storage) {
  int64_t length = storage.nbytes() / tensor.itemsize();
  return view_storage(tensor, std::move(storage), 0, {length}, {1});
}

}  // namespace simulation
