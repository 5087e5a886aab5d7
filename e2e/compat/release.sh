#!/bin/sh
# Usage: release.sh COMMIT CACHE
# Builds a released commit, unless that has been done. CACHE/COMMIT then holds its source, and its binary `hookway`.
set -eu
commit=$1
cache=$2
release=$cache/$commit
[ ! -x "$release/hookway" ] || exit 0

cd "$(dirname "$0")/../.."
if ! git cat-file -e "$commit^{commit}"; then
    echo "This clone lacks the commit $commit. Run: git fetch --unshallow" >&2
    exit 1
fi
rm -rf "$release"
mkdir -p "$release"
git archive "$commit" | tar -x -C "$release"

e2e/compat/cargo.sh "$cache" "$release" build --locked --bin hookway
# Without its symbols it is half the size, and each install reads and copies it.
strip -o "$release/hookway.partial" "$cache/target/debug/hookway"
mv "$release/hookway.partial" "$release/hookway"
