{{- if .Values.relay.enabled }}
{{- $values := .Values.relay }}
{{- $args := list "--role=proxy" "--route=direct" "--egress-socket=off" "--drain-timeout=6s" "--advertise=$(NODE_IP)" (printf "--relay-listen=:%d" (int $values.port)) }}
{{- if $values.all }}{{ $args = append $args "--relay-all" }}{{ end }}
{{- range $values.sourceRanges }}{{ $args = append $args (print "--relay-allow=" .) }}{{ end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hookway.metadata" (dict "root" . "name" "hookway-chart-relay" "component" "relay") | nindent 2 }}
  {{- include "hookway.kept" . | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "hookway.metadata" (dict "root" . "name" "hookway-relay" "component" "relay") | nindent 2 }}
  {{- include "hookway.kept" . | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  # Only one replica fits on a node, so a rollout must not wait for a spare node.
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  # This gives the controller time to add a new replica to the EndpointSlices, before the next one is stopped.
  minReadySeconds: 3
  selector:
    matchLabels:
      {{- include "hookway.labels" "relay" | nindent 6 }}
  template:
    metadata:
      {{- include "hookway.podMetadata" (dict "component" "relay" "values" $values) | nindent 6 }}
    spec:
      serviceAccountName: hookway-chart-relay
      hostNetwork: true
      dnsPolicy: Default
      {{- include "hookway.pod" (dict "root" . "values" $values) | nindent 6 }}
      containers:
        - {{ include "hookway.container" (dict "root" . "values" $values "args" $args "adminHost" "127.0.0.1" "adminPort" $values.adminPort) | indent 10 | trim }}
          env:
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          ports:
            - {name: relay, containerPort: {{ $values.port }}}
          volumeMounts:
            - {name: state, mountPath: /state}
      volumes:
        - {name: state, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "hookway.metadata" (dict "root" . "name" "hookway-relay" "component" "relay") | nindent 2 }}
  {{- include "hookway.kept" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "hookway.labels" "relay" | nindent 6 }}
{{- $relay := dict "root" . "account" "hookway-chart-relay" "name" "relay" "kept" true }}
{{- include "hookway.grant" (merge (dict "rules" (include "hookway.rules.relay" .)) $relay) }}
{{- include "hookway.grant" (merge (dict "namespace" .Release.Namespace "rules" (include "hookway.rules.relay.namespace" .)) $relay) }}
{{- end }}
