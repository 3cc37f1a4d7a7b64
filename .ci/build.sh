# Sourced by the checks that need kernels of their own beside the installed ones.

# Usage: build_package DIR [CMAKE OPTION...]
# Makes DIR/site/inlaid, a copy of the package with newly built kernels. Unlike pip, which would
# install without them, this stops at a compiler's error or warning.
build_package() {
  local dir=$1
  shift
  cmake -S . -B "$dir/cmake" -G Ninja --log-level=WARNING \
    -DCMAKE_BUILD_TYPE=Release -DINLAID_WERROR=ON \
    -DPython_EXECUTABLE="$(command -v python)" \
    -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" "$@"
  cmake --build "$dir/cmake"
  rm -rf "$dir/site"
  mkdir "$dir/site"
  tar -c -C src --exclude='*.so' inlaid | tar -x -C "$dir/site"
  cmake --install "$dir/cmake" --prefix "$dir/site"
}
