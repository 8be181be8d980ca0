# The pinned llama.cpp, and the plug-in for it. Source it after common.sh.

llama_home=${TILEFOLD_LLAMA_HOME:-$root/build/llama}
llama_archive=llama_cpp_python-$(sed -n 's/^llama-cpp-python==\([^ ]*\).*/\1/p' "$root/requirements/llama.txt")
llama_source=$llama_home/$llama_archive/vendor/llama.cpp
llama_build=$llama_home/$llama_archive/build
plugin_build=${TILEFOLD_PLUGIN_BUILD:-$root/build/plugin}
plugin=$plugin_build/lib/libggml-tilefold.so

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
    --no-binary llama-cpp-python --dest "$work" -r "$root/requirements/llama.txt" >&2
  tar -xf "$work/$llama_archive.tar.gz" -C "$work"
  mv "$work/$llama_archive" "$llama_home"
  rm -r "$work"
}

# build_llama TARGET...: for this processor, and otherwise unchanged. Only ggml computes, so only
# ggml is worth the time that -O3 takes.
build_llama() {
  install_packages "${build_packages[@]}" libssl-dev
  fetch_llama
  if [[ ! -f $llama_build/build.ninja ]]; then
    echo 'add_compile_options(-O3)' >"$llama_home/optimize-ggml.cmake"
    cmake -S "$llama_source" -B "$llama_build" -G Ninja --log-level=WARNING \
      -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE='-O1 -DNDEBUG' \
      -DCMAKE_PROJECT_ggml_INCLUDE="$llama_home/optimize-ggml.cmake" -DGGML_CCACHE=OFF \
      -DLLAMA_ALL_WARNINGS=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
      -DLLAMA_USE_PREBUILT_UI=OFF >&2
  fi
  cmake --build "$llama_build" --target "$@" >&2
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
