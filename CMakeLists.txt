cmake_minimum_required(VERSION 3.18)
project(inlaid LANGUAGES CXX)

option(INLAID_WERROR "Treat warnings as errors" OFF)
set(INLAID_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined")
set(INLAID_UNUSED "" CACHE STRING "Instruction sets that will not run, to be compiled in haste")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# No implicit fused multiply-adds: every instantiation of a kernel must round alike, or a token's
# result would depend on the size of its batch.
add_library(flags INTERFACE)
target_include_directories(flags INTERFACE csrc)
target_compile_options(flags INTERFACE -Wall -Wextra -ffp-contract=off -fno-strict-aliasing)
if(INLAID_WERROR)
  target_compile_options(flags INTERFACE -Werror)
endif()
if(INLAID_SANITIZE)
  # At -O3, instrumented kernels take minutes to compile.
  target_compile_options(flags INTERFACE
    -O1 -g1 -fsanitize=${INLAID_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(flags INTERFACE -fsanitize=${INLAID_SANITIZE})
endif()

add_library(haste INTERFACE)
target_compile_options(haste INTERFACE -O0 -g0 -w -fno-sanitize=all)

nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
  csrc/attention_metadata.cpp csrc/bindings.cpp csrc/dispatch.cpp csrc/experts.cpp csrc/ops.cpp
  csrc/program.cpp csrc/thread_pool.cpp)
target_link_libraries(_native PRIVATE flags Threads::Threads)

# The one kernel source, compiled into a namespace of its own for each instruction set.
function(add_kernels isa)
  add_library(${isa} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE INLAID_ISA=${isa})
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_link_libraries(${isa} PRIVATE flags)
  if(isa IN_LIST INLAID_UNUSED)
    target_link_libraries(${isa} PRIVATE haste)
  endif()
  target_link_libraries(_native PRIVATE ${isa})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx512 ${avx512_flags} -mavx512vnni -mavx512bf16)
  add_kernels(avx512vnni ${avx512_flags} -mavx512vnni)
  add_kernels(avx512bw ${avx512_flags})
  add_kernels(avxvnni ${avx2_flags} -mavxvnni)
  add_kernels(avx2 ${avx2_flags})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
else()
  message(FATAL_ERROR "There are no kernels for ${CMAKE_SYSTEM_PROCESSOR}")
endif()

install(TARGETS _native LIBRARY DESTINATION inlaid/ops)
