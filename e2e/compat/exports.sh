#!/bin/sh
# Usage: exports.sh COMMIT CACHE
# Fails if code that compiled against a library crate of the release would not compile against this tree's.
set -eu
release=$2/$1
cache=$2
cd "$(dirname "$0")/../.."

version=0.51.0
tool=$cache/cargo-semver-checks-$version
if [ ! -x "$tool/bin/cargo-semver-checks" ]; then
    CARGO_PROFILE_DEV_DEBUG=false cargo install --locked --debug --root "$tool" "cargo-semver-checks@$version"
fi

# Writes rustdoc's JSON for the crates in $1 to the directory $2. cargo-semver-checks can do this too, but
# it ignores Cargo.lock and builds the dependencies again for each crate. The binary is among the packages because it
# chooses k8s-openapi's version.
describe() {
    flags='-Z unstable-options --output-format json --document-private-items --document-hidden-items --cap-lints allow'
    rm -f "$cache"/target/doc/hookway_*.json
    RUSTC_BOOTSTRAP=1 RUSTDOCFLAGS=$flags e2e/compat/cargo.sh "$cache" "$1" \
        doc --locked --no-deps --lib --workspace --exclude hookway-e2e --exclude hookway-bench
    rm -rf "$2" "$2.partial"
    mkdir -p "$2.partial"
    cp "$cache"/target/doc/hookway_*.json "$2.partial"
    mv "$2.partial" "$2"
}

# The JSON's format changes with the compiler.
released=$release/exports-$(rustc --version | cut -d ' ' -f 2)
[ -d "$released" ] || describe "$release" "$released"
current=$cache/current-exports
describe "$PWD" "$current"

broken=''
for baseline in "$released"/*.json; do
    crate=$(basename "$baseline" .json)
    echo "Checking the exports of $crate"
    "$tool/bin/cargo-semver-checks" semver-checks --release-type minor \
        --baseline-rustdoc "$baseline" --current-rustdoc "$current/$crate.json" || broken="$broken $crate"
done
if [ -n "$broken" ]; then
    echo "These crates no longer export what $1 did:$broken" >&2
    exit 1
fi
