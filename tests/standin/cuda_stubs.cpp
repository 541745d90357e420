// Autograd and `Tensor.to` ask torch's C++ side for CUDA's streams and allocator, which a CPU build
// lacks. These stubs answer for a device that does nothing.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace at {

// torch looks the hooks up under this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  bool isBuilt() const override { return true; }
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

using DeviceWithoutStreams = c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>;

REGISTER_CUDA_HOOKS(CUDAHooks);
C10_REGISTER_GUARD_IMPL(CUDA, DeviceWithoutStreams);

}  // namespace at
