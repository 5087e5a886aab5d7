#!/bin/sh
# Usage: cargo.sh CACHE SOURCE ARGUMENT...
# Runs Cargo on the workspace in SOURCE. Every source shares CACHE/target, so that dependencies are built once.
set -eu
export CARGO_TARGET_DIR="$1/target"
cd "$2"
shift 2

# Cargo tells a workspace's crates apart by relative path and file time, so it would take another source's for these.
last_source=$CARGO_TARGET_DIR/last-source
if [ "$(cat "$last_source" 2>/dev/null)" != "$PWD" ]; then
    rm -rf "$CARGO_TARGET_DIR"/debug/.fingerprint/hookway-*
    mkdir -p "$CARGO_TARGET_DIR"
    echo "$PWD" >"$last_source"
fi
exec cargo "$@"
