# A post-renderer for Helm 4, which runs a chart's manifests through `hookway inject`.
apiVersion: v1
type: postrenderer/v1
name: hookway
version: 0.1.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: hookway
      args: [inject, --filename, "-"]
