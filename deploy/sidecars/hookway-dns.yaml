# Adds no container. It points a pod at a Hookway whose --dns-listen pods can reach, given as `dnsAddress` in
# --sidecar-values.
name: hookway-dns
template: true
allowHostNetwork: true
dnsPolicy: None
dnsConfig:
  nameservers:
    - "{{ values.dnsAddress | default('10.96.0.153') }}"
  searches:
    - "{{ namespace }}.svc"
    - svc
  options:
    - {name: ndots, value: "2"}
