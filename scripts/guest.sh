# Runs a program under Linux in an emulator. Source it after common.sh. The program gets every
# variable named TILEFOLD_TEST_*, and may append to the files TILEFOLD_DIGESTS and TILEFOLD_LEDGER.

bochs_home=$(realpath -m "${TILEFOLD_BOCHS_HOME:-$root/build/bochs}")
digests=$(realpath "${TILEFOLD_DIGESTS:-/dev/null}")
ledger=$(realpath "${TILEFOLD_LEDGER:-/dev/null}")

# make_guest PREFIX PROGRAM ARGUMENT...: enters a temporary folder, and leaves `linux` and `initrd`
# in its folder `disc`. PREFIX is shell text that comes before the program in the guest.
make_guest() {
  local program name
  program=$(realpath -e "$2")
  [[ -d $bochs_home/guest ]] || "$root/scripts/bochs/make-guest" "$bochs_home/guest"
  install_packages cpio
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  cd "$work"
  mkdir -p guest/{proc,sys,tmp} disc
  cp "$bochs_home"/guest/{busybox,permit.so,switch_on.ko} "$(command -v chrt)" guest
  strip -o guest/program "$program"
  ldd "$program" | grep -o '/[^ ]*' | xargs cp -L --parents -t guest
  export TILEFOLD_TEST_SEEDS=${TILEFOLD_TEST_SEEDS:-20}
  local prefix=$1
  shift 2
  cat >guest/init <<INIT
#!/busybox sh
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sysfs /sys
export TERM=dumb TILEFOLD_DIGESTS=/tmp/digests TILEFOLD_LEDGER=/tmp/ledger
$(for name in "${!TILEFOLD_TEST_@}"; do echo "export $name=${!name@Q}"; done)
$prefix /program ${@@Q}
status=\$?
for file in digests ledger; do [ ! -f /tmp/\$file ] || /busybox sed "s/^/\$file: /" /tmp/\$file; done
echo "exit status \$status"
/busybox sleep 1
/busybox poweroff -f
INIT
  chmod +x guest/init
  (cd guest && find . | cpio --quiet -o -H newc) >disc/initrd
  cp "$bochs_home/guest/linux" disc
}

# read_console LOG...: shows what the guest wrote to console.txt, or else the emulator's logs. It
# fails unless the program ended with the status 0.
read_console() {
  sed -i 's/\r//g' console.txt
  sed -n 's/^digests: //p' console.txt >>"$digests"
  sed -n 's/^ledger: //p' console.txt >>"$ledger"
  grep -vE '^(digests|ledger): ' console.txt || tail "$@" >&2
  grep -qx 'exit status 0' console.txt
}
