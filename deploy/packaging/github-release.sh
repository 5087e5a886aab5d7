#!/bin/sh
# Makes the GitHub release of TAG from the files that OUT/SHA256SUMS lists: github-release.sh OUT TAG.
# gh takes its token from GH_TOKEN, and the repository from GH_REPO or the clone.
set -eu
[ $# = 2 ] || { echo "usage: $0 OUT TAG" >&2; exit 2; }
cd "$1"
tag=$2
sha256sum --quiet --check SHA256SUMS

set -- --verify-tag --generate-notes
case $tag in *-*) set -- "$@" --prerelease ;; esac
while read -r _ file; do set -- "$@" "$file"; done <SHA256SUMS
gh release create "$tag" "$@" SHA256SUMS
