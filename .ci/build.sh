# Sourced by the checks that build kernels of their own, beside the installed ones.

# Usage: configure DIR [CMAKE OPTION...]
# Unlike pip, which would install without the kernels, the build stops at an error or a warning.
configure() {
  cmake -S . -B "$1/cmake" -G Ninja --log-level=WARNING \
    -DCMAKE_BUILD_TYPE=Release -DINLAID_WERROR=ON \
    -DPython_EXECUTABLE="$(command -v python)" \
    -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" "${@:2}"
}

# Usage: configure_with_zig DIR TARGET [CMAKE OPTION...]
# Makes DIR/c++, a cross-compiler for Zig's TARGET, and configures a build that uses it.
configure_with_zig() {
  local dir=$1 target=$2 tool
  mkdir -p "$dir"
  # Zig passes Clang an option of its own that a compilation does not use.
  for tool in "c++ -target $target -Qunused-arguments" ar ranlib; do
    printf '#!/bin/sh\nexec "%s" -m ziglang %s "$@"\n' "$(command -v python)" "$tool" \
      > "$dir/${tool%% *}"
    chmod +x "$dir/${tool%% *}"
  done
  configure "$dir" -DCMAKE_CXX_COMPILER="$dir/c++" -DCMAKE_AR="$dir/ar" \
    -DCMAKE_RANLIB="$dir/ranlib" "${@:3}"
}

# Usage: build_pool_test OUTPUT COMPILER [OPTION...]
build_pool_test() {
  "${@:2}" -std=c++20 -O1 -Wall -Wextra -Werror -Icsrc -o "$1" \
    tests/kernels/thread_pool.cpp csrc/program.cpp csrc/thread_pool.cpp
}

# Usage: test_ops_in PYTHON [PYTEST ARGUMENT...]
# Runs tests/ops here, with each call of the kernels sent to PYTHON, which can import them.
test_ops_in() {
  REMOTE_PYTHON=$1 PYTHONPATH=.ci:src \
    python -m pytest -q -p remote_kernels --confcutdir=tests/ops tests/ops "${@:2}"
}

# The x86 instruction sets that this CPU lacks, as a value for INLAID_UNUSED.
unused_instruction_sets() {
  for need in avx512:avx512_bf16 avx512vnni:avx512_vnni avx512bw:avx512bw avxvnni:avx_vnni; do
    grep -qw "${need#*:}" /proc/cpuinfo || printf '%s;' "${need%:*}"
  done
}
