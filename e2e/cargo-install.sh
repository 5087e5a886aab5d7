#!/bin/sh
# Installs the last commit with `cargo install --locked --git`, as a user would, and runs the result.
# Cargo builds from a clone, so this fails if the build needs a file that is not committed, or if Cargo.lock is stale.
set -eu
cd "$(dirname "$0")/.."
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT

# The debug profile and the usual target directory spare the dependencies a second build.
"${CARGO:-cargo}" install --locked --git "file://$PWD" --rev "$(git rev-parse HEAD)" hookway \
    --debug --target-dir "${CARGO_TARGET_DIR:-target}" --root "$root"

[ "$(ls "$root/bin")" = hookway ] || { echo "$0: Cargo installed more than hookway" >&2; exit 1; }
"$root/bin/hookway" --version | grep -Fx "hookway $(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)"
"$root/bin/hookway" inject --sidecar-dir deploy/sidecars --filename - >"$root/injected.yaml" <<'YAML'
apiVersion: v1
kind: Pod
metadata: {name: web, annotations: {hookway.dev/inject: logger}}
spec: {containers: [{name: app, image: app}]}
YAML
grep -q 'name: logger' "$root/injected.yaml" || { echo "$0: the pod got no sidecar" >&2; exit 1; }
echo "The installed hookway injects a sidecar."
