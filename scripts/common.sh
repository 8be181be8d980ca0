# Shared by the scripts, which source it. Everything here reports on stderr, so that the output of
# `scripts/run --json` is JSON alone.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${TILEFOLD_VENV:-$root/.venv}

# Without a cache of bytecode, each process would compile PyTorch's source again.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=${PYTHONPYCACHEPREFIX:-$root/build/pycache}

build_packages=(g++ cmake ninja-build libcli11-dev nlohmann-json3-dev)
test_packages=("${build_packages[@]}" libgtest-dev libopenmpi-dev openmpi-bin python3-dev python3-venv)
clang_packages=(clang clang-format libomp-dev)
arm_packages=(g++-aarch64-linux-gnu googletest qemu-user)
# The parts that a plain build leaves out.
all_parts=(-DTILEFOLD_MPI=ON -DTILEFOLD_PYTHON=ON "-DPython_EXECUTABLE=$venv/bin/python")

# install_packages NAME...: installs those Debian packages that are missing.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu. Assuming that it has the equivalents of: $*" >&2
    return
  fi
  local name missing=() as_root=()
  for name; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed* ]] ||
      missing+=("$name")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}" >&2
  ((EUID == 0)) || as_root=(sudo)
  # Several scripts may run at once.
  flock "$root/scripts" "${as_root[@]}" apt-get update -qq >&2
  flock "$root/scripts" "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# install_requirements NAME [PIP_OPTION...]: installs requirements/NAME.txt into .venv, unless that
# is done already. An environment that TILEFOLD_VENV names is used as it is.
install_requirements() {
  local wanted=$root/requirements/$1.txt installed=$venv/$1.installed
  if [[ -n ${TILEFOLD_VENV:-} ]] || cmp -s "$wanted" "$installed"; then return; fi
  echo "Installing requirements/$1.txt into $venv" >&2
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv" >&2
  flock "$root/requirements" \
    "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile "${@:2}" -r "$wanted" >&2
  cp "$wanted" "$installed"
}

# Adds the GPU back end to `all_parts`, if there is a CUDA compiler.
add_cuda() {
  if command -v nvcc >/dev/null; then
    install_requirements cuda --no-deps
    all_parts+=(-DTILEFOLD_CUDA=ON "-DTILEFOLD_PYTHON3=$venv/bin/python")
  else
    echo "There is no nvcc, so src/cuda/hopper is left out." >&2
  fi
}

# The CMake option that leaves out the kernels which this processor cannot run.
kernels_for_this_processor() {
  local avx2_only=ON
  ! grep -qwE 'avx_vnni|avx512_vnni' /proc/cpuinfo || avx2_only=OFF
  echo "-DTILEFOLD_AVX2_ONLY=$avx2_only"
}

# sources PATTERN...: the project's files of those names, from the root, one per line.
sources() {
  local pattern names=()
  for pattern; do names+=(-o -name "$pattern"); done
  (cd "$root" && find . \( -path './build*' -o -path './.*' -o -path ./dist \) -prune -o \
    -type f \( -false "${names[@]}" \) -printf '%P\n' | sort)
}
