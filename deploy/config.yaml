# /etc/hookway/config.yaml. The keys are the flags of `hookway --help`.
kubeconfig: /etc/hookway/kubeconfig
capture: webhooks
sidecar-dir: /etc/hookway/sidecars
