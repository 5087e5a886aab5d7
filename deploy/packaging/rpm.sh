#!/bin/sh
# Packs a hookway as an RPM package: rpm.sh BINARY VERSION OUT. It takes the variables that deb.sh does.
set -eu
[ $# = 3 ] || { echo "usage: $0 BINARY VERSION OUT" >&2; exit 2; }
binary=$(realpath "$1") out=$3 here=$(realpath "$(dirname "$0")")
case ${ARCH:-$(uname -m)} in
amd64 | x86_64) cpu=x86_64 ;;
arm64 | aarch64) cpu=aarch64 ;;
*) echo "$0: ARCH is amd64 or arm64" >&2; exit 2 ;;
esac
case ${COMPRESSION:-xz} in
xz) payload=w6.xzdio ;;
none) payload=w0.gzdio ;;
*) echo "$0: COMPRESSION is xz or none" >&2; exit 2 ;;
esac
# rpmbuild runs files.sh in another directory.
NATIVE=$(realpath "${NATIVE:-$binary}")
export NATIVE
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# The spec cannot quote these two paths, and the repository's may have a space.
cp "$here/package/after-install.sh" "$here/package/before-removal.sh" "$work"

# A tilde makes 1.0.0-rc.1 sort before 1.0.0.
rpmbuild -bb --quiet --target "$cpu-linux" \
    --define "_topdir $work" --define "_dbpath $work/db" --define "_binary_payload $payload" \
    --define "_buildhost localhost" --define "hookway_version $(echo "$2" | tr - '~')" \
    --define "hookway_binary $binary" --define "hookway_sources $here" --define "hookway_scripts $work" \
    --define "packager ${MAINTAINER:-$(cat "$here/package/maintainer.txt")}" \
    --define "hookway_date $(LC_ALL=C date --utc --date "@${SOURCE_DATE_EPOCH:-$(date +%s)}" '+%a %b %d %Y')" \
    "$here/package/hookway.spec" >/dev/null
install -D -m 644 "$work/RPMS/$cpu"/*.rpm "$out"
echo "Wrote $out"
