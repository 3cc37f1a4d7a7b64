cmake_minimum_required(VERSION 3.18)
if(CMAKE_GENERATOR MATCHES "Visual Studio" AND NOT CMAKE_GENERATOR_TOOLSET)
  set(CMAKE_GENERATOR_TOOLSET ClangCL)
endif()
project(inlaid LANGUAGES CXX)

option(INLAID_WERROR "Treat warnings as errors" OFF)
set(INLAID_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined")
set(INLAID_UNUSED "" CACHE STRING "Instruction sets that will not run, to be left unoptimised")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# MSVC has no vector types. GCC for Windows spills AVX registers to a stack that it aligns only to
# 16 bytes, with instructions that then crash (its bug 54412).
if(WIN32 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "On Windows the kernels need Clang: Visual Studio's clang-cl, or MinGW's")
endif()

find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_library(flags INTERFACE)
target_include_directories(flags INTERFACE csrc)
# No implicit fused multiply-adds: every instantiation of a kernel must round alike, or a token's
# result would depend on the size of its batch.
if(MSVC)  # clang-cl, which reads -Wall as -Weverything.
  target_compile_options(flags INTERFACE /W4 /clang:-ffp-contract=off /clang:-fno-strict-aliasing)
else()
  target_compile_options(flags INTERFACE -Wall -Wextra -ffp-contract=off -fno-strict-aliasing)
endif()
if(INLAID_WERROR)
  target_compile_options(flags INTERFACE -Werror)
endif()
if(INLAID_SANITIZE)
  # At -O3, instrumented kernels take minutes to compile.
  target_compile_options(flags INTERFACE
    -O1 -g1 -fsanitize=${INLAID_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(flags INTERFACE -fsanitize=${INLAID_SANITIZE})
endif()

add_library(unoptimised INTERFACE)
target_compile_options(unoptimised INTERFACE -O0 -g0 -w -fno-sanitize=all)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
  csrc/attention.cpp
  csrc/attention_metadata.cpp
  csrc/bindings.cpp
  csrc/delta_rule.cpp
  csrc/dispatch.cpp
  csrc/experts.cpp
  csrc/ops.cpp
  csrc/packing.cpp
  csrc/products.cpp
  csrc/program.cpp
  csrc/rescoring.cpp
  csrc/sampling.cpp
  csrc/thread_pool.cpp)
target_link_libraries(_native PRIVATE flags Threads::Threads)

# The one kernel source, compiled into a namespace of its own for each instruction set.
function(add_kernels isa)
  add_library(${isa} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE INLAID_ISA=${isa})
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_link_libraries(${isa} PRIVATE flags)
  if(isa IN_LIST INLAID_UNUSED)
    target_link_libraries(${isa} PRIVATE unoptimised)
  endif()
  target_link_libraries(_native PRIVATE ${isa})
endfunction()

# A Mac can build for the other kind of Mac.
set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
if(processor MATCHES "^(x86_64|AMD64)$")
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx512 ${avx512_flags} -mavx512vnni -mavx512bf16)
  add_kernels(avx512vnni ${avx512_flags} -mavx512vnni)
  add_kernels(avx512bw ${avx512_flags})
  add_kernels(avxvnni ${avx2_flags} -mavxvnni)
  add_kernels(avx2 ${avx2_flags})
elseif(processor MATCHES "^(aarch64|arm64)$" AND APPLE)
  add_kernels(neon)  # The compiler's default is the M1, which has dot products.
elseif(processor MATCHES "^(aarch64|arm64)$")
  # GCC would move a step's loads ahead of its products, and run out of registers.
  set(in_order $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_kernels(i8mm -march=armv8.2-a+dotprod+i8mm ${in_order})
  add_kernels(neon -march=armv8.2-a+dotprod ${in_order})
else()
  message(FATAL_ERROR "There are no kernels for ${processor}")
endif()

install(TARGETS _native LIBRARY DESTINATION inlaid/ops)
