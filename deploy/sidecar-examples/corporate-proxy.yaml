# yaml-language-server: $schema=../sidecar.schema.json
#
# Every pod in a namespace with the label network=corporate trusts the company's CA and uses its proxy. Put your whole
# trust bundle in ca.crt, because most programs then trust nothing else.
name: corporate-proxy
autoInject: {namespaceSelector: {matchLabels: {network: corporate}}}
allowHostNetwork: true
files:
  - name: corporate-ca
    data:
      ca.crt: |
        -----BEGIN CERTIFICATE-----
        Replace this with your CA's certificate.
        -----END CERTIFICATE-----
appContainers:
  - volumeMounts: [{name: corporate-ca, mountPath: /etc/corporate-ca, readOnly: true}]
    env:
      - {name: SSL_CERT_FILE, value: /etc/corporate-ca/ca.crt, merge: keep}
      - {name: NODE_EXTRA_CA_CERTS, value: /etc/corporate-ca/ca.crt, merge: keep}
      - {name: REQUESTS_CA_BUNDLE, value: /etc/corporate-ca/ca.crt, merge: keep}
      - {name: HTTP_PROXY, value: "http://proxy.corp.example:3128", merge: keep}
      - {name: HTTPS_PROXY, value: "http://proxy.corp.example:3128", merge: keep}
      - {name: NO_PROXY, value: "localhost,127.0.0.1,.svc,.cluster.local,10.0.0.0/8", merge: append, separator: ","}
