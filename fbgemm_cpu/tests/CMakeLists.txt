foreach(name embedding gemm quantize rowmap)
  add_executable(test_${name} test_${name}.cpp)
  target_link_libraries(test_${name} PRIVATE fbgemm_cpu Threads::Threads)
  target_compile_options(test_${name} PRIVATE -O1 -Wall -Wextra -ffp-contract=off)
  add_test(NAME ${name} COMMAND test_${name})
endforeach()
target_include_directories(test_gemm PRIVATE ../src)

# The example fails unless it gets Python's scores, here for a model with every kind of step.
set(stored ${CMAKE_CURRENT_SOURCE_DIR}/stored/model-1.fbg
           ${CMAKE_CURRENT_SOURCE_DIR}/stored/request-1.txt)
if(CMAKE_CROSSCOMPILING)
  add_executable(test_serve ../example/serve.cpp)
  target_link_libraries(test_serve PRIVATE fbgemm_cpu)
  add_test(NAME serve COMMAND test_serve ${stored})
endif()

if(CMAKE_CROSSCOMPILING_EMULATOR MATCHES qemu-aarch64)
  # This core has no dot product, so a kernel that used one regardless would end the test.
  add_test(NAME gemm_on_cortex_a53 COMMAND test_gemm)
  set_tests_properties(gemm_on_cortex_a53 PROPERTIES ENVIRONMENT QEMU_CPU=cortex-a53)
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CROSSCOMPILING)
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
  add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  add_test(NAME example_on_installed_copy
           COMMAND ${CMAKE_CTEST_COMMAND}
                   --build-and-test ${PROJECT_SOURCE_DIR}/example ${CMAKE_CURRENT_BINARY_DIR}/example
                   --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
                   --build-options -DCMAKE_PREFIX_PATH=${prefix}
                                   -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
                                   "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}"
                   --test-command serve ${stored})
  set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(example_on_installed_copy PROPERTIES FIXTURES_REQUIRED installed)
endif()
