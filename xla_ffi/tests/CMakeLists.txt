find_package(GTest REQUIRED)

add_executable(kernel_tests
  detector_test.cc exchange_test.cc executor_test.cc gpu_direct_test.cc gpu_faults_test.cc
  gpu_kernels_test.cc gpu_runtime_test.cc gpu_schedule_test.cc group_test.cc layout_test.cc forwarding_test.cc rows_test.cc
  gpu_numbers_test.cc launch_barrier_test.cc ragged_test.cc scale_test.cc self_test_test.cc sequencer_test.cc)
target_link_libraries(kernel_tests PRIVATE uccl_ep_testing uccl_ep_networks GTest::gtest_main)
set_source_files_properties(executor_test.cc gpu_numbers_test.cc rows_test.cc PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-Wno-psabi")
# With sanitizers, optimising this file takes a minute, and running it takes a second.
set_property(SOURCE rows_test.cc APPEND PROPERTY COMPILE_OPTIONS -Og)
gtest_discover_tests(kernel_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
