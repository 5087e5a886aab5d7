#!/bin/sh
# Packs a static hookway as the Dockerfile does, with no container engine: image.sh BINARY ARCH NAME:TAG OUT.
# The archive is both an OCI layout and Docker's format, and the same binary gives the same bytes.
set -eu
[ $# = 4 ] || { echo "usage: $0 BINARY ARCH NAME:TAG OUT" >&2; exit 2; }
binary=$1 arch=$2 name=$3 out=$4
case $name in
*[!A-Za-z0-9._/:-]*) echo "$0: $name is not an image's name" >&2; exit 2 ;;
esac
case ${name##*/} in
?*:?*) ;;
*) echo "$0: $name needs a tag" >&2; exit 2 ;;
esac
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022

pack() {
    tar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --format=ustar "$@"
}

# Stores standard input as a blob, and prints its digest.
store() {
    cat >"$work/blob"
    digest=$(sha256sum <"$work/blob" | cut -c1-64)
    mv "$work/blob" "$work/image/blobs/sha256/$digest"
    echo "$digest"
}

# The fields that point at a blob: describe TYPE DIGEST.
describe() {
    printf '"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%s' \
        "$1" "$2" "$(wc -c <"$work/image/blobs/sha256/$2")"
}

mkdir -p "$work/image/blobs/sha256" "$work/root/bin"
install -m 755 "$binary" "$work/root/bin/hookway"
ln -s hookway "$work/root/bin/entrypoint.sh"
ln -s hookway "$work/root/bin/hookway-entrypoint"
pack -C "$work/root" -cf "$work/layer.tar" bin
layer=$(store <"$work/layer.tar")

config=$(store <<JSON
{"os":"linux","architecture":"$arch","rootfs":{"type":"layers","diff_ids":["sha256:$layer"]},
"config":{"User":"65532:65532","Env":["PATH=/bin"],"Entrypoint":["hookway-entrypoint"]}}
JSON
)
manifest=$(store <<JSON
{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json",
"config":{$(describe config.v1+json "$config")},"layers":[{$(describe layer.v1.tar "$layer")}]}
JSON
)
cat >"$work/image/index.json" <<JSON
{"schemaVersion":2,"manifests":[{$(describe manifest.v1+json "$manifest"),
"annotations":{"io.containerd.image.name":"$name","org.opencontainers.image.ref.name":"$name"}}]}
JSON
cat >"$work/image/manifest.json" <<JSON
[{"Config":"blobs/sha256/$config","RepoTags":["$name"],"Layers":["blobs/sha256/$layer"]}]
JSON
echo '{"imageLayoutVersion":"1.0.0"}' >"$work/image/oci-layout"

mkdir -p "$(dirname "$out")"
pack -C "$work/image" -cf "$out" blobs index.json manifest.json oci-layout
echo "Wrote $name to $out"
