# pip drives this file. For the native tests: cmake -B build -DUCCL_EP_TESTS=ON
cmake_minimum_required(VERSION 3.21)
project(jax_uccl_ep LANGUAGES CXX)

option(UCCL_EP_PYTHON "Build the Python extension" OFF)

enable_testing()
add_subdirectory(proxy)
add_subdirectory(xla_ffi)
add_subdirectory(fuzz)
