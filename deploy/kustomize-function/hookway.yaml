# List this file under `transformers` in a kustomization, and keep hookway-inject.sh beside it.
apiVersion: hookway.dev/v1
kind: Inject
metadata:
  name: hookway
  annotations:
    config.kubernetes.io/function: |
      exec: {path: ./hookway-inject.sh}
