# yaml-language-server: $schema=../sidecar.schema.json
#
# A pod annotated `hookway.dev/inject: fluent-bit` has the files in /var/log/app shipped to a Fluentd or Fluent Bit
# server. Each record gets the namespace, and the namespace's label `team`.
name: fluent-bit
template: true
native: true
containers:
  - name: fluent-bit
    image: fluent/fluent-bit:3.2
    args: [--config=/etc/fluent-bit/fluent-bit.conf]
    volumeMounts:
      - {name: fluent-bit-config, mountPath: /etc/fluent-bit, readOnly: true}
      - {name: fluent-bit-logs, mountPath: /var/log/app, readOnly: true}
    securityContext:
      runAsNonRoot: true
      runAsUser: 65534
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: fluent-bit-logs, emptyDir: {}}
appContainers:
  - volumeMounts: [{name: fluent-bit-logs, mountPath: /var/log/app}]
# This leaves time to send the last records after the app has stopped.
pod: {terminationGracePeriodSeconds: 45}
files:
  - name: fluent-bit-config
    data:
      fluent-bit.conf: |
        [INPUT]
            Name           tail
            Path           /var/log/app/*.log
            Read_from_Head On
        [FILTER]
            Name   record_modifier
            Match  *
            Record namespace {{ namespace }}
            Record team {{ namespaceLabels.team | default('none', true) }}
        [OUTPUT]
            Name  forward
            Match *
            Host  {{ values.logHost | default('fluentd.logging.svc') }}
