#!/bin/sh
# Packs a tarball for each architecture, and their checksums: dist.sh BINARIES OUT ARCH...
# BINARIES holds ARCH/hookway for each. The first ARCH is this machine's, whose binary writes the completions.
set -eu
[ $# -ge 3 ] || { echo "usage: $0 BINARIES OUT ARCH..." >&2; exit 2; }
binaries=$1 out=$2 native=$1/$3/hookway repository=$(dirname "$0")/../..
shift 2
version=$("$native" --version)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"

for arch in "$@"; do
    name=hookway-${version##* }-linux-$arch
    mkdir -p "$work/$name/completions"
    cp -R "$binaries/$arch/hookway" "$repository/LICENSE" "$repository/README.md" "$repository/deploy" \
        "$repository/CONTRIBUTING.md" "$repository/docs" "$work/$name"
    rm -r "$work/$name/deploy/packaging"
    for completion in bash:hookway.bash zsh:_hookway fish:hookway.fish; do
        "$native" completions "${completion%:*}" >"$work/$name/completions/${completion#*:}"
    done
    tar --sort=name --owner=0 --group=0 --numeric-owner --mode=u+w,go=rX -C "$work" -czf "$out/$name.tar.gz" "$name"
    (cd "$out" && sha256sum "$name.tar.gz") >>"$work/SHA256SUMS"
    echo "Wrote $out/$name.tar.gz"
done
cp "$work/SHA256SUMS" "$out"
