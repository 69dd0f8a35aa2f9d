# The PyTorch operator library: fbgemm_cpu and its bindings in one shared object.
cmake_minimum_required(VERSION 3.22)
project(fbgemm_ops LANGUAGES CXX)

set(TORCH_FOLDER "" CACHE PATH "The folder of the installed torch package")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_subdirectory(fbgemm_cpu EXCLUDE_FROM_ALL)
find_library(TORCH_CPU torch_cpu PATHS "${TORCH_FOLDER}/lib" NO_DEFAULT_PATH REQUIRED)

file(GLOB bindings CONFIGURE_DEPENDS fbgemm_gpu/csrc/*.cpp)
if(FBGEMM_INFERENCE_ONLY)
  list(FILTER bindings EXCLUDE REGEX "/tbe_training.cpp$")
endif()
add_library(fbgemm_ops MODULE ${bindings} ${FBGEMM_CPU_OBJECTS})
target_include_directories(fbgemm_ops SYSTEM PRIVATE "${TORCH_FOLDER}/include")
target_compile_definitions(fbgemm_ops PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
set_source_files_properties(fbgemm_gpu/csrc/probes.cpp PROPERTIES INCLUDE_DIRECTORIES
                            ${PROJECT_SOURCE_DIR}/fbgemm_cpu/src)
fbgemm_precompile(fbgemm_ops <torch/csrc/stable/library.h> <torch/csrc/stable/tensor.h>)
fbgemm_join_folders(fbgemm_ops ${bindings})
# Those that include stable/ops.h stay apart, as its `contiguous` would make ours ambiguous.
list(FILTER bindings INCLUDE REGEX "/(binding|jagged_math|pooled|rowmap|sparse_bucketize).cpp$")
set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP with_torch_operators)
# Bindings hold no loops, and -O1 halves their build time.
target_compile_options(fbgemm_ops PRIVATE -O1)
target_link_libraries(fbgemm_ops PRIVATE fbgemm_cpu_settings "${TORCH_CPU}")
# `import torch` has loaded its libraries already, so no path to them is recorded.
set_target_properties(fbgemm_ops PROPERTIES SKIP_BUILD_RPATH ON VISIBILITY_INLINES_HIDDEN ON)

# TorchScript classes need torch's own ABI, so they are a library apart, for this release alone.
option(FBGEMM_SCRIPT_CLASSES "Build torch.classes.fbgemm" ON)
if(FBGEMM_SCRIPT_CLASSES AND EXISTS "${TORCH_FOLDER}/include/torch/custom_class.h")
  file(STRINGS "${TORCH_FOLDER}/version.py" version_line REGEX "^__version__")
  string(REGEX MATCH "[0-9][0-9a-z.]*" torch_release "${version_line}")
  find_library(C10 c10 PATHS "${TORCH_FOLDER}/lib" NO_DEFAULT_PATH REQUIRED)
  add_library(fbgemm_classes MODULE fbgemm_gpu/csrc/classes/classes.cpp
                                    fbgemm_gpu/csrc/classes/shortcut.cpp)
  target_include_directories(fbgemm_classes SYSTEM PRIVATE "${TORCH_FOLDER}/include")
  target_compile_definitions(fbgemm_classes PRIVATE AT_PER_OPERATOR_HEADERS
                                                    FBGEMM_TORCH_RELEASE="${torch_release}")
  target_compile_features(fbgemm_classes PRIVATE cxx_std_20)
  target_compile_options(fbgemm_classes PRIVATE -O1 -Wall -Wextra)
  target_link_libraries(fbgemm_classes PRIVATE "${TORCH_CPU}" "${C10}")
  # One unit reads torch's headers once.
  set_target_properties(fbgemm_classes PROPERTIES SKIP_BUILD_RPATH ON VISIBILITY_INLINES_HIDDEN ON
                                                  UNITY_BUILD ON)
endif()
