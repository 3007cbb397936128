find_package(GTest REQUIRED)

add_executable(kernel_tests exchange_test.cc group_test.cc layout_test.cc rows_test.cc)
target_link_libraries(kernel_tests PRIVATE uccl_ep_runtime GTest::gtest_main)
set_source_files_properties(rows_test.cc PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-Wno-psabi")
gtest_discover_tests(kernel_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
