# The PyTorch operator library: fbgemm_cpu and its bindings in one shared object.
cmake_minimum_required(VERSION 3.22)
project(fbgemm_ops LANGUAGES CXX)

set(TORCH_FOLDER "" CACHE PATH "The folder of the installed torch package")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_subdirectory(fbgemm_cpu EXCLUDE_FROM_ALL)
if(APPLE)
  # There a program cannot catch an exception whose type is hidden.
  target_compile_options(fbgemm_cpu_settings INTERFACE "SHELL:-Xclang -ftype-visibility=default")
endif()
find_library(TORCH_CPU torch_cpu PATHS "${TORCH_FOLDER}/lib" NO_DEFAULT_PATH REQUIRED)

file(GLOB bindings CONFIGURE_DEPENDS fbgemm_gpu/csrc/*.cpp)
if(FBGEMM_INFERENCE_ONLY)
  list(FILTER bindings EXCLUDE REGEX "/tbe_training.cpp$")
  add_compile_definitions(FBGEMM_INFERENCE_ONLY)
endif()
add_library(fbgemm_ops SHARED ${bindings} ${FBGEMM_CPU_OBJECTS})
target_include_directories(fbgemm_ops SYSTEM PRIVATE "${TORCH_FOLDER}/include")
target_compile_definitions(fbgemm_ops PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
set_source_files_properties(fbgemm_gpu/csrc/probes.cpp PROPERTIES INCLUDE_DIRECTORIES
                            ${PROJECT_SOURCE_DIR}/fbgemm_cpu/src)
fbgemm_precompile(fbgemm_ops <torch/csrc/stable/library.h> <torch/csrc/stable/tensor.h>)
fbgemm_join_folders(fbgemm_ops ${bindings})
# Those that include stable/ops.h stay apart, as its `contiguous` would make ours ambiguous. So do
# those that share operands.h with them.
list(FILTER bindings INCLUDE REGEX "/(attention|binding|interaction|jagged_math|pooled|retrieval|rowmap|sparse_bucketize).cpp$")
set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP with_torch_operators)
# Bindings hold no loops, and -O1 halves their build time.
target_compile_options(fbgemm_ops PRIVATE -O1)
target_link_libraries(fbgemm_ops PRIVATE fbgemm_cpu_settings "${TORCH_CPU}")
# `import torch` has loaded its libraries already, so no path to them is recorded. The suffix is that
# of Python's extensions, on macOS too.
set(packaged SKIP_BUILD_RPATH ON VISIBILITY_INLINES_HIDDEN ON SUFFIX .so)
set_target_properties(fbgemm_ops PROPERTIES ${packaged})

# The runner of saved models, for C++ programs that have no PyTorch. It exports Model and Delta, and
# the linker drops the kernels that those never reach.
add_library(fbgemm_serve SHARED ${FBGEMM_CPU_OBJECTS})
target_link_libraries(fbgemm_serve PRIVATE fbgemm_cpu_settings)
target_link_options(fbgemm_serve PRIVATE LINKER:$<IF:$<PLATFORM_ID:Darwin>,-dead_strip,--gc-sections>)
set_target_properties(fbgemm_serve PROPERTIES ${packaged})

# What needs torch's own ABI is a library apart, for this release alone.
option(FBGEMM_SCRIPT_CLASSES "Build torch.classes.fbgemm, and the library for libtorch" ON)
if(FBGEMM_SCRIPT_CLASSES AND EXISTS "${TORCH_FOLDER}/include/torch/custom_class.h")
  file(STRINGS "${TORCH_FOLDER}/version.py" version_line REGEX "^__version__")
  string(REGEX MATCH "[0-9][0-9a-z.]*" torch_release "${version_line}")
  find_library(C10 c10 PATHS "${TORCH_FOLDER}/lib" NO_DEFAULT_PATH REQUIRED)
  file(GLOB classes CONFIGURE_DEPENDS fbgemm_gpu/csrc/classes/*.cpp fbgemm_gpu/csrc/aten/*.cpp)
  add_library(fbgemm_classes SHARED ${classes})
  fbgemm_join_folders(fbgemm_classes ${classes})
  target_include_directories(fbgemm_classes PRIVATE fbgemm_cpu/include)
  target_compile_definitions(fbgemm_classes PRIVATE AT_PER_OPERATOR_HEADERS
                                                    FBGEMM_TORCH_RELEASE="${torch_release}")
  target_link_libraries(fbgemm_classes PRIVATE "${TORCH_CPU}" "${C10}")

  # The schemas are declared in Python. tests/deploy/test_registry.py writes them to this file.
  set(schema_file ${PROJECT_SOURCE_DIR}/fbgemm_gpu/csrc/libtorch/schemas.txt)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${schema_file})
  file(READ ${schema_file} schemas)
  file(CONFIGURE OUTPUT generated/schemas.inc CONTENT [[R"schemas(@schemas@)schemas"]] @ONLY)
  add_library(fbgemm_libtorch SHARED fbgemm_gpu/csrc/libtorch/loader.cpp)
  target_include_directories(fbgemm_libtorch PRIVATE ${PROJECT_BINARY_DIR}/generated)
  target_link_libraries(fbgemm_libtorch PRIVATE fbgemm_ops fbgemm_classes "${TORCH_CPU}")
  target_link_options(fbgemm_libtorch PRIVATE
                      "LINKER:-rpath,$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")

  foreach(library fbgemm_classes fbgemm_libtorch)
    target_include_directories(${library} SYSTEM PRIVATE "${TORCH_FOLDER}/include")
    target_compile_features(${library} PRIVATE cxx_std_20)
    target_compile_options(${library} PRIVATE -O1 -Wall -Wextra
                           $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
    set_target_properties(${library} PROPERTIES ${packaged})
  endforeach()
endif()
