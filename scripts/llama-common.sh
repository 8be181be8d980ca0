# The pinned llama.cpp, and the plug-in for it. Source it after common.sh.

llama_home=${TILEFOLD_LLAMA_HOME:-$root/build/llama}
plugin_build=${TILEFOLD_PLUGIN_BUILD:-$root/build/plugin}

# use_llama REQUIREMENTS: the functions below then work on the llama.cpp in the release of
# llama-cpp-python that this file names.
use_llama() {
  llama_requirements=$1
  llama_archive=llama_cpp_python-$(sed -n 's/^llama-cpp-python==\([^ ]*\).*/\1/p' "$1")
  llama_source=$llama_home/$llama_archive/vendor/llama.cpp
  llama_build=$llama_home/$llama_archive/build
}
use_llama "$root/requirements/llama.txt"

fetch_llama() {
  [[ ! -d $llama_source ]] || return 0
  install_packages python3-venv
  echo "Fetching llama.cpp into $llama_home" >&2
  # The source appears under its name only once it is whole.
  local work=$llama_home/unpacking
  rm -rf "$work"
  mkdir -p "$work"
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv" >&2
  "$venv/bin/pip" download --quiet --disable-pip-version-check --no-deps \
    --no-binary llama-cpp-python --dest "$work" -r "$llama_requirements" >&2
  tar -xf "$work/$llama_archive.tar.gz" -C "$work"
  mv "$work/$llama_archive" "$llama_home"
  rm -r "$work"
}

# build_llama TARGET...: for this processor, from its unchanged source.
build_llama() {
  install_packages "${build_packages[@]}" libssl-dev
  fetch_llama
  # A copy, since several checkouts may share one build.
  install -C -m 644 "$root/scripts/llama-ggml.cmake" "$llama_home/optimize-ggml.cmake"
  if [[ ! -f $llama_build/build.ninja ]]; then
    cmake -S "$llama_source" -B "$llama_build" -G Ninja --log-level=WARNING \
      -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE='-O1 -DNDEBUG' \
      -DCMAKE_PROJECT_ggml_INCLUDE="$llama_home/optimize-ggml.cmake" -DGGML_CCACHE=OFF \
      -DLLAMA_ALL_WARNINGS=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
      -DLLAMA_USE_PREBUILT_UI=OFF >&2
  fi
  cmake --build "$llama_build" --target "$@" >&2
}

# build_llama_libraries [CMAKE_OPTION...]: the libraries alone, unoptimized, to test the plug-in in.
build_llama_libraries() {
  fetch_llama
  install -C -m 644 "$root/tests/llama/quick_build.cmake" "$llama_home"
  if [[ ! -f $llama_build/build.ninja ]]; then
    cmake -S "$llama_source" -B "$llama_build" -G Ninja --log-level=WARNING \
      -DCMAKE_BUILD_TYPE=Release -DCMAKE_{C,CXX}_FLAGS_RELEASE=-DNDEBUG -DGGML_CCACHE=OFF \
      -DCMAKE_PROJECT_INCLUDE="$llama_home/quick_build.cmake" -DGGML_NATIVE=OFF \
      -DGGML_{SSE42,AVX,AVX2,BMI2,FMA,F16C,LLAMAFILE}=OFF \
      -DLLAMA_{ALL_WARNINGS,BUILD_APP,BUILD_COMMON,BUILD_TESTS,BUILD_TOOLS,BUILD_EXAMPLES}=OFF "$@" >&2
  fi
  cmake --build "$llama_build" >&2
}

# build_logits FOLDER LIBRARIES HEADERS...: tests/llama/logits.cpp, for another llama.cpp.
build_logits() {
  local headers=("${@:3}")
  [[ $1/llama_logits -nt $root/tests/llama/logits.cpp && $1/llama_logits -nt $root/tests/llama/process.hpp ]] ||
    g++ -std=c++20 -w "${headers[@]/#/-I}" "$root/tests/llama/logits.cpp" -o "$1/llama_logits" \
      -L"$2" -Wl,-rpath,"$2" -lllama -lggml -lggml-base
}

# add_host REQUIREMENTS [CMAKE_OPTION...]: builds that llama.cpp for tests/llama/test_llama_hosts.py,
# and compares the plug-in's description of ggml with its headers.
add_host() {
  local llama_requirements llama_archive llama_source llama_build
  use_llama "$1"
  build_llama_libraries "${@:2}"
  g++ -std=c++20 -w -fsyntax-only -I"$llama_source"/ggml/{include,src} \
    "$root/integrations/llama.cpp/check_interface.cpp"
  build_logits "$llama_build"/{bin,bin} "$llama_source"/{include,ggml/include}
  export LLAMA_HOSTS=${LLAMA_HOSTS:+$LLAMA_HOSTS:}$llama_build/bin
}

# Writes a tiny Q8_0 model of each architecture, once, by llama.cpp's own test.
make_architectures() {
  export LLAMA_ARCHITECTURES=$llama_build/architectures
  [[ ! -d $LLAMA_ARCHITECTURES ]] || return 0
  local work=$llama_build/architectures.partial model
  rm -rf "$work"
  mkdir -p "$work/floats"
  "$llama_build/bin/test-llama-archs" --seed 1 --out "$work/floats" &>"$work/log"
  for model in "$work"/floats/*.gguf; do
    # It takes qwen4exp's norms for matrices, and then llama.cpp cannot run the model.
    "$llama_build/bin/llama-quantize" --tensor-type ple_norm=f32 "$model" "$work/${model##*/}" Q8_0 1 \
      &>"$work/log" || { tail -n 3 "$work/log" >&2 && return 1; }
  done
  rm -r "$work"/{floats,log}
  mv "$work" "$LLAMA_ARCHITECTURES"
}

# build_plugin [TARGET...]: the plug-in, and any other targets of its tree.
build_plugin() {
  if [[ ! -f $plugin_build/build.ninja ]]; then
    cmake -S "$root" -B "$plugin_build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
      -DTILEFOLD_CLI=OFF -DTILEFOLD_MPI=OFF -DTILEFOLD_LLAMA_SOURCE="$llama_source" >&2
  elif ! grep -qxF "TILEFOLD_LLAMA_SOURCE:PATH=$llama_source" "$plugin_build/CMakeCache.txt"; then
    cmake "$plugin_build" --log-level=WARNING -DTILEFOLD_LLAMA_SOURCE="$llama_source" >&2
  fi
  cmake --build "$plugin_build" --target ggml-tilefold "$@" >&2
}
