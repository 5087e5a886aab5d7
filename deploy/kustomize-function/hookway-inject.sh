#!/bin/sh
# Kustomize passes a ResourceList on standard input, and reads one back. Add further flags here, such as --sidecar-dir.
exec hookway inject --filename -
