# Builds the kernels and the runtime, which need neither XLA nor Python, and then the extension.
add_library(uccl_ep_rows STATIC cpu/processor.cc cpu/rows_portable.cc)
target_link_libraries(uccl_ep_rows PUBLIC uccl_ep_settings)
# Every fused multiply-add is spelled out, so that all variants round alike.
target_compile_options(uccl_ep_rows PRIVATE -ffp-contract=off -Wno-psabi)
# Unoptimised, the matrix products are 45 times slower, which is too slow even for a quick build.
target_compile_options(uccl_ep_rows PRIVATE $<$<CONFIG:None>:-O2>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(uccl_ep_rows PRIVATE cpu/block_product_bf16.cc cpu/rows_avx2.cc cpu/rows_avx512.cc)
  set_source_files_properties(cpu/rows_avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  # GCC 12's own AVX-512 header trips its warnings about uninitialised values.
  set(quiet_gcc $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  set(avx512 "-mavx512f;-mavx512bw;-mfma;-Wno-uninitialized;${quiet_gcc}")
  set_source_files_properties(cpu/rows_avx512.cc PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(cpu/block_product_bf16.cc PROPERTIES COMPILE_OPTIONS
    "${avx512};-mavx512bf16")
endif()

add_subdirectory(gpu)

add_library(uccl_ep_runtime STATIC
  cpu/dispatch.cc cpu/exchange.cc cpu/gather.cc cpu/ragged.cc
  cpu/rings.cc cpu/scatter.cc runtime/engine.cc runtime/group.cc
  runtime/group_records.cc runtime/group_self_test.cc runtime/group_setup.cc
  runtime/launch_barrier.cc runtime/leader.cc runtime/runner.cc runtime/self_test.cc
  runtime/sequencer.cc runtime/spare_threads.cc)
target_link_libraries(uccl_ep_runtime PUBLIC uccl_ep_gpu uccl_ep_proxy uccl_ep_rows)

if(UCCL_EP_PYTHON)
  add_subdirectory(testing EXCLUDE_FROM_ALL)  # tools/gpu_report.py names it beside the extension.
else()
  add_subdirectory(testing)
endif()
if(UCCL_EP_TESTS)
  add_subdirectory(tests)
endif()

if(NOT UCCL_EP_PYTHON)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# This finds each package's folder without importing it, because the build has jaxlib but not jax.
foreach(name jaxlib nanobind)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE ${name}_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endforeach()
find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_folder}/cmake NO_DEFAULT_PATH)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOMINSIZE
  ffi/grouped_matmul.cc ffi/handlers.cc ffi/parse.cc python/bind_group.cc python/bind_hardware.cc
  python/bind_process.cc python/bind_testing.cc python/bind_tuning.cc python/module.cc
  testing/loopback.cc testing/probes.cc)
target_include_directories(_native SYSTEM PRIVATE ${jaxlib_folder}/include)
target_link_libraries(_native PRIVATE uccl_ep_proxy_testing uccl_ep_runtime)
install(TARGETS _native LIBRARY DESTINATION jax_uccl_ep)

# The tuner compiles its candidates with these sources.
install(DIRECTORY ../proxy ../xla_ffi DESTINATION jax_uccl_ep/sources
  FILES_MATCHING PATTERN *.h PATTERN *.cu PATTERN *_driver.cc PATTERN *_entry.cc
  PATTERN executor.cc PATTERN fiber.cc PATTERN wait.cc PATTERN tests EXCLUDE PATTERN testing EXCLUDE)
