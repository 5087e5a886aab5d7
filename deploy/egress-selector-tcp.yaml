# For kube-apiserver's --egress-selector-config-file, when Hookway runs with --egress-listen on port 8131.
# The three files come from: hookway certs issue kube-apiserver --out /etc/kubernetes/hookway
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection:
      proxyProtocol: HTTPConnect
      transport:
        tcp:
          url: https://127.0.0.1:8131
          tlsConfig:
            caBundle: /etc/kubernetes/hookway/ca.crt
            clientCert: /etc/kubernetes/hookway/tls.crt
            clientKey: /etc/kubernetes/hookway/tls.key
