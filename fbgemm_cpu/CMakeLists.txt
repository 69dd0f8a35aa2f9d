# The kernel library. It builds on its own and knows nothing of PyTorch.
cmake_minimum_required(VERSION 3.22)
project(fbgemm_cpu VERSION 1.0.0 LANGUAGES CXX)

option(FBGEMM_CPU_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FBGEMM_INFERENCE_ONLY "Leave out the tables' backward pass and optimizers" OFF)
option(FBGEMM_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FBGEMM_PORTABLE_ONLY "Run the portable kernels under every instruction set's name" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(fbgemm_cpu_settings INTERFACE)
target_compile_features(fbgemm_cpu_settings INTERFACE cxx_std_20)
target_include_directories(fbgemm_cpu_settings INTERFACE include)
# Quantized bytes depend on each rounding, so only an explicit multiply-add may be fused.
target_compile_options(fbgemm_cpu_settings INTERFACE -Wall -Wextra -ffp-contract=off
                                                     -fno-math-errno)
if(FBGEMM_SANITIZE)
  # Unoptimized code builds sooner, but its intrinsics are too slow to run.
  set(level $<IF:$<BOOL:${FBGEMM_PORTABLE_ONLY}>,-O0,-Og>)
  target_compile_options(fbgemm_cpu_settings INTERFACE ${level} -g1 -fsanitize=address,undefined
                         -fno-sanitize=vptr -fno-sanitize-recover=all)
  target_link_options(fbgemm_cpu_settings INTERFACE -fsanitize=address,undefined)
endif()
find_package(Threads REQUIRED)
target_link_libraries(fbgemm_cpu_settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
# src/runtime/parallel.cpp refers to OpenMP weakly. Clang's own runtime would be a second pool of
# threads beside PyTorch's, and on macOS only PyTorch brings one.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  target_compile_options(fbgemm_cpu_settings INTERFACE -fopenmp)
else()
  target_compile_options(fbgemm_cpu_settings INTERFACE -fopenmp-simd)
endif()
if(APPLE)
  target_link_options(fbgemm_cpu_settings INTERFACE LINKER:-undefined,dynamic_lookup)
else()
  target_link_libraries(fbgemm_cpu_settings INTERFACE -Wl,--no-as-needed gomp)
endif()

# Most files take longer to read the standard headers than to compile. A compiler cache cannot
# reuse what was built with precompiled headers, so they are left out where there is one.
function(fbgemm_precompile target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE <algorithm> <array> <cmath> <functional> <optional>
                              <span> <stdexcept> <string> <vector> ${ARGN})
  endif()
endfunction()

# For the same reason, a folder's files are compiled as one unit, so their private names must differ.
function(fbgemm_join_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
                                             UNITY_BUILD_RELOCATABLE ON)
  foreach(source ${ARGN})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name})
  endforeach()
endfunction()

# A file named *.simd.cpp is compiled once per instruction set.
file(GLOB_RECURSE common_sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS src/*.simd.cpp)
list(REMOVE_ITEM common_sources ${simd_sources})
if(FBGEMM_INFERENCE_ONLY)
  set(training "/embedding/(pending_decay|sorted_lookups|step|update)[^/]*$")
  list(FILTER common_sources EXCLUDE REGEX ${training})
  list(FILTER simd_sources EXCLUDE REGEX ${training})
endif()

set(instruction_sets portable)
if(FBGEMM_PORTABLE_ONLY)
  target_compile_definitions(fbgemm_cpu_settings INTERFACE FBGEMM_PORTABLE_ONLY)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi2)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  # Clang takes any argument of 64 bytes that holds a vector for one of AVX-512.
  list(APPEND avx2_flags $<$<NOT:$<CXX_COMPILER_ID:GNU>>:-Wno-psabi>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND instruction_sets neon)
endif()

# Of several copies of an inline function the linker keeps the first. Objects are listed from the
# lowest instruction set up, so the copy that is kept runs wherever its callers do.
foreach(part common ${instruction_sets})
  if(part STREQUAL common)
    add_library(fbgemm_cpu_${part} OBJECT ${common_sources})
    fbgemm_join_folders(fbgemm_cpu_${part} ${common_sources})
  else()
    add_library(fbgemm_cpu_${part} OBJECT ${simd_sources})
    target_compile_definitions(fbgemm_cpu_${part} PRIVATE FBGEMM_ISA=${part} FBGEMM_ISA_${part})
    target_compile_options(fbgemm_cpu_${part} PRIVATE ${${part}_flags})
  endif()
  target_include_directories(fbgemm_cpu_${part} PRIVATE src)
  if(part STREQUAL avx512 AND CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    # A precompiled header forgets the pragmas of simd/x86.h.
    target_compile_options(fbgemm_cpu_${part} PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  if(part MATCHES avx)
    fbgemm_precompile(fbgemm_cpu_${part} ${PROJECT_SOURCE_DIR}/src/simd/x86.h)
  else()
    fbgemm_precompile(fbgemm_cpu_${part})
  endif()
  if(NOT CMAKE_CXX_VISIBILITY_PRESET STREQUAL hidden AND NOT APPLE)
    # Otherwise no exported function could be inlined into its neighbours.
    target_compile_options(fbgemm_cpu_${part} PRIVATE -fno-semantic-interposition)
  endif()
  target_link_libraries(fbgemm_cpu_${part} PRIVATE fbgemm_cpu_settings)
  list(APPEND FBGEMM_CPU_OBJECTS $<TARGET_OBJECTS:fbgemm_cpu_${part}>)
endforeach()

add_library(fbgemm_cpu SHARED ${FBGEMM_CPU_OBJECTS})
add_library(fbgemm_cpu::fbgemm_cpu ALIAS fbgemm_cpu)
set_target_properties(fbgemm_cpu PROPERTIES VERSION ${PROJECT_VERSION}
                                            SOVERSION ${PROJECT_VERSION_MAJOR})
target_include_directories(fbgemm_cpu PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(fbgemm_cpu PUBLIC cxx_std_20)
target_link_libraries(fbgemm_cpu PRIVATE $<BUILD_INTERFACE:fbgemm_cpu_settings>)

if(PROJECT_IS_TOP_LEVEL)
  include(GNUInstallDirs)
  include(CMakePackageConfigHelpers)
  set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/fbgemm_cpu)
  install(TARGETS fbgemm_cpu EXPORT package INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(DIRECTORY include/ TYPE INCLUDE)
  install(EXPORT package NAMESPACE fbgemm_cpu:: FILE fbgemm_cpuConfig.cmake
          DESTINATION ${package_folder})
  write_basic_package_version_file(fbgemm_cpuConfigVersion.cmake COMPATIBILITY SameMajorVersion)
  install(FILES ${PROJECT_BINARY_DIR}/fbgemm_cpuConfigVersion.cmake DESTINATION ${package_folder})
else()
  set(FBGEMM_CPU_OBJECTS ${FBGEMM_CPU_OBJECTS} PARENT_SCOPE)
endif()

if(FBGEMM_CPU_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
