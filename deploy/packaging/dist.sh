#!/bin/sh
# Packs a tarball, a .deb and an .rpm for each architecture, and their checksums: dist.sh BINARIES OUT ARCH...
# BINARIES holds ARCH/hookway for each. The first ARCH is this machine's, whose binary writes the manual pages and the
# completions. deb.sh describes the variables COMPRESSION and MAINTAINER.
set -eu
[ $# -ge 3 ] || { echo "usage: $0 BINARIES OUT ARCH..." >&2; exit 2; }
binaries=$1 out=$2 here=$(dirname "$0") repository=$(dirname "$0")/../..
export NATIVE="$1/$3/hookway"
shift 2
version=$("$NATIVE" --version)
version=${version##* }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"

for arch in "$@"; do
    binary=$binaries/$arch/hookway name=hookway-$version-linux-$arch
    mkdir -p "$work/$name/completions"
    cp -R "$binary" "$repository/LICENSE" "$repository/README.md" "$repository/deploy" \
        "$repository/CONTRIBUTING.md" "$repository/docs" "$work/$name"
    rm -r "$work/$name/deploy/packaging"
    for completion in bash:hookway.bash zsh:_hookway fish:hookway.fish; do
        "$NATIVE" completions "${completion%:*}" >"$work/$name/completions/${completion#*:}"
    done
    "$NATIVE" man "$work/$name/man"
    tar --sort=name --owner=0 --group=0 --numeric-owner --mode=u+w,go=rX -C "$work" -czf "$out/$name.tar.gz" "$name"
    echo "Wrote $out/$name.tar.gz"

    deb=hookway_${version}_$arch.deb
    rpm=hookway-$version-1.$(echo "$arch" | sed 's/amd64/x86_64/; s/arm64/aarch64/').rpm
    ARCH=$arch "$here/deb.sh" "$binary" "$version" "$out/$deb"
    ARCH=$arch "$here/rpm.sh" "$binary" "$version" "$out/$rpm"
    (cd "$out" && sha256sum "$name.tar.gz" "$deb" "$rpm") >>"$work/SHA256SUMS"
done
cp "$work/SHA256SUMS" "$out"
