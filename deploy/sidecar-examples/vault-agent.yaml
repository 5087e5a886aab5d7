# yaml-language-server: $schema=../sidecar.schema.json
#
# A pod annotated `hookway.dev/inject: vault-agent` finds a secret from Vault in /vault/secrets/secret.json when it
# starts. The annotations vault.example/role and vault.example/secret choose the role and the secret's path.
name: vault-agent
template: true
native: true
mountToken: true
containers:
  - name: vault-agent
    image: hashicorp/vault:1.18
    command: [vault, agent, -config=/vault/config/agent.hcl]
    # The app's containers wait for this probe.
    startupProbe: {exec: {command: [test, -s, /vault/secrets/secret.json]}, periodSeconds: 1, failureThreshold: 120}
    volumeMounts:
      - {name: vault-config, mountPath: /vault/config, readOnly: true}
      - {name: vault-secrets, mountPath: /vault/secrets}
    securityContext:
      runAsNonRoot: true
      runAsUser: 65534
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: vault-secrets, emptyDir: {medium: Memory}}
appContainers:
  - volumeMounts: [{name: vault-secrets, mountPath: /vault/secrets, readOnly: true}]
files:
  - name: vault-config
    data:
      # The tojson filter quotes the pod's text. Vault's own template has other delimiters, so that Hookway leaves it.
      agent.hcl: |
        vault {
          address = {{ values.vaultAddress | default('https://vault.vault.svc:8200') | tojson }}
        }
        auto_auth {
          method "kubernetes" {
            config = {
              role = {{ annotations['vault.example/role'] | default(serviceAccountName) | tojson }}
            }
          }
        }
        template {
          source          = "/vault/config/secret.tpl"
          destination     = "/vault/secrets/secret.json"
          left_delimiter  = "[["
          right_delimiter = "]]"
        }
      secret.tpl: >-
        [[ with secret {{ annotations['vault.example/secret'] | default('secret/data/' ~ namespace) | tojson }} ]]
        [[- .Data.data | toJSON ]][[ end ]]
