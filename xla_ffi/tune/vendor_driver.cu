// Runs a GPU candidate, which is compiled into it, on the first CUDA or HIP device.
//
// The device has a copy of the arena with no guard pages. What is written to them comes back,
// though, and is compared with the rest.
#include "xla_ffi/gpu/vendor.h"
#include "xla_ffi/tune/driver.h"
#include "xla_ffi/tune/script_kernel.h"

int main(int count, char** words) {
  using namespace uccl_ep::gpu;
  using namespace uccl_ep::tune;
  const auto check = [](vendor::Result result) {
    if (result != GPU(Success)) give_up(GPU(GetErrorString)(result));
  };
  const Arguments arguments(count, words);
  if (mprotect(arguments.arena, arguments.bytes, PROT_READ | PROT_WRITE)) give_up("no arena");

  const auto* function = reinterpret_cast<const void*>(&entry<ScriptKernel, kMaxThreads>);
  vendor::DeviceProperties device;
  void* copy;
  check(GPU(GetDeviceProperties)(&device, 0));
  check(GPU(Malloc)(&copy, arguments.bytes));
  ScriptKernel::Arguments arena{static_cast<std::byte*>(copy), static_cast<std::byte*>(copy)};
  void* list[] = {&arena};
  serve([&](Request::Kind kind) {
    if (kind == Request::kUpload) {
      check(GPU(Memcpy)(copy, arguments.arena, arguments.bytes, GPU(MemcpyDefault)));
    } else if (kind == Request::kRun) {
      check(GPU(LaunchKernel)(function, device.multiProcessorCount, kMaxThreads, list, 0, nullptr));
    } else if (kind == Request::kDownload) {
      check(GPU(Memcpy)(arguments.arena, copy, arguments.bytes, GPU(MemcpyDefault)));
    }
    check(GPU(DeviceSynchronize)());
  });
}
