#!/bin/sh
# Pushes one image for all architectures, and a chart that uses it: push.sh BINARIES OUT REGISTRY ARCH...
# BINARIES, OUT and ARCH are as for dist.sh, which must have run. The chart joins the files and checksums in OUT.
# REGISTRY is a host and a path, to which skopeo and Helm are logged in. PLAIN_HTTP=true is for one without TLS.
set -eu
[ $# -ge 4 ] || { echo "usage: $0 BINARIES OUT REGISTRY ARCH..." >&2; exit 2; }
binaries=$1 out=$2 here=$(dirname "$0") plain_http=${PLAIN_HTTP:-false}
[ -n "$3" ] || { echo "$0: give a REGISTRY, such as registry.example.com/team" >&2; exit 2; }
# An image's name must be in lower case, and an account's name often is not.
registry=$(printf %s "${3%/}" | tr '[:upper:]' '[:lower:]')
version=$("$1/$4/hookway" --version)
version=${version##* }
shift 3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
(cd "$out" && sha256sum --quiet --check SHA256SUMS)

# The fields that point at the blob FILE: describe TYPE FILE.
describe() {
    printf '"mediaType":"application/vnd.oci.image.%s.v1+json","digest":"sha256:%s","size":%s' \
        "$1" "$(sha256sum <"$2" | cut -c1-64)" "$(wc -c <"$2")"
}

# The blobs of all the images go into one OCI layout, whose only entry is an index of them.
mkdir "$work/layout"
manifests=''
for arch in "$@"; do
    "$here/image.sh" "$binaries/$arch/hookway" "$arch" "$registry/hookway:$version" "$work/image.tar" >/dev/null
    tar -C "$work/layout" -xf "$work/image.tar"
    skopeo inspect --raw "oci:$work/layout" >"$work/manifest"
    platform="\"platform\":{\"os\":\"linux\",\"architecture\":\"$arch\"}"
    manifests="${manifests:+$manifests,}{$(describe manifest "$work/manifest"),$platform}"
done
printf '{"schemaVersion":2,"mediaType":"application/vnd.oci.image.index.v1+json","manifests":[%s]}' "$manifests" \
    >"$work/index"
cp "$work/index" "$work/layout/blobs/sha256/$(sha256sum <"$work/index" | cut -c1-64)"
printf '{"schemaVersion":2,"manifests":[{%s}]}' "$(describe index "$work/index")" >"$work/layout/index.json"

cp -R "$here/../helm/hookway" "$work/chart"
sed -i -e '/^  # .*make image/d' -e "s|^  repository: localhost/hookway\$|  repository: $registry/hookway|" \
    "$work/chart/values.yaml"
helm package "$work/chart" --version "$version" --app-version "$version" --destination "$work" >/dev/null
chart=hookway-chart-$version.tgz
cp "$work/hookway-$version.tgz" "$out/$chart"
(cd "$out" && grep -vF "  $chart" SHA256SUMS && sha256sum "$chart") >"$work/SHA256SUMS"
cp "$work/SHA256SUMS" "$out"

# The image goes first, so that no published chart names an image that is missing.
if [ "$plain_http" = true ]; then verify=false; else verify=true; fi
skopeo copy --quiet --all "--dest-tls-verify=$verify" "oci:$work/layout" "docker://$registry/hookway:$version"
echo "Pushed $registry/hookway:$version"
helm push "--plain-http=$plain_http" "$out/$chart" "oci://$registry/charts"
