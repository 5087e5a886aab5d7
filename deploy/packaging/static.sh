#!/bin/sh
# Links a static hookway: static.sh PROFILE ARCH OUT. ARCH is amd64 or arm64.
set -eu
[ $# = 3 ] || { echo "usage: $0 PROFILE ARCH OUT" >&2; exit 2; }
profile=$1 out=$(realpath -m "$3")
case $2 in
amd64) cpu=x86_64 ;;
arm64) cpu=aarch64 ;;
*) echo "$0: ARCH is amd64 or arm64, not $2" >&2; exit 2 ;;
esac
cd "$(dirname "$0")/../.."
mkdir -p "${out%/*}"

# Flags after `--` reach only the last crate, so the others are shared with ordinary builds.
set -- -- -C target-feature=+crt-static -C strip=symbols
if [ "$cpu" != "$(uname -m)" ]; then
    set -- --target "$cpu-unknown-linux-gnu" "$@" -C "linker=$cpu-linux-gnu-gcc"
elif { echo glibc 2.36; getconf GNU_LIBC_VERSION; } | sort --version-sort --check=quiet; then
    # Every start reads the relocations. An older glibc cannot read them packed.
    set -- "$@" -C link-arg=-Wl,-z,pack-relative-relocs
fi
if [ "$profile" = dev ]; then
    # An output of its own spares the binary that tests are running, though Cargo then links it every time.
    cargo rustc --locked --profile dev --bin hookway "$@" --emit "link=$out"
else
    # This sets the level of link-time optimisation. Functions that were compiled for size stay that way.
    set -- "$@" -C opt-level=3
    made=$(cargo rustc --locked --profile "$profile" --bin hookway --message-format json-render-diagnostics "$@")
    install "$(printf '%s\n' "$made" | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')" "$out"
fi

headers=$(readelf --program-headers "$out")
case $headers in *INTERP*) echo "$0: $out is not static" >&2; exit 1 ;; esac
