#!/bin/sh
# Renders each of the chart's uses as a directory for `kubectl apply -k`: manifests.sh OUT.
set -eu
[ $# = 1 ] || { echo "usage: $0 OUT" >&2; exit 2; }
chart=$(dirname "$0")/../helm/hookway

for values in "$chart"/uses/*.yaml; do
    use=$(basename "$values" .yaml)
    objects=$(helm template hookway "$chart" --namespace hookway-system --values "$values")
    mkdir -p "$1/$use"
    printf '%s\n' "# Made by \`make manifests\` from deploy/helm/hookway/uses/$use.yaml. Edit the chart instead." \
        "$objects" | grep -v -e '^# Source: ' -e '^$' >"$1/$use/hookway.yaml"
    printf '%s\n' 'apiVersion: kustomize.config.k8s.io/v1beta1' 'kind: Kustomization' 'resources: [hookway.yaml]' \
        >"$1/$use/kustomization.yaml"
done
