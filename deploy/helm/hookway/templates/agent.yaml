{{- if .Values.agent.enabled }}
{{- if and .Values.gateway.enabled (eq .Values.gateway.route "direct") }}
{{- fail "gateway.route=direct uses no agents; set agent.enabled=false" }}
{{- end }}
{{- $values := .Values.agent }}
{{- $account := include "hookway.agentAccount" . }}
{{- $args := list "--role=agent" "--token-file=/token/token" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hookway.metadata" (dict "root" . "name" "hookway-agent" "component" "agent") | nindent 2 }}
spec:
  # A node's old agent is stopped only once its new one is ready, so the node is never without a tunnel.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 10%}
  # An agent is ready as soon as it has one tunnel. This gives it time to connect to the other gateways.
  minReadySeconds: 3
  selector:
    matchLabels:
      {{- include "hookway.labels" "agent" | nindent 6 }}
  template:
    metadata:
      {{- include "hookway.podMetadata" (dict "component" "agent" "values" $values) | nindent 6 }}
    spec:
      serviceAccountName: {{ $account }}
      # The agent reaches the kubelet on loopback, and needs no CNI and no cluster DNS.
      hostNetwork: true
      dnsPolicy: Default
      {{- include "hookway.pod" (dict "root" . "values" $values) | nindent 6 }}
      containers:
        - {{ include "hookway.container" (dict "root" . "values" $values "args" $args "adminHost" "127.0.0.1" "adminPort" $values.adminPort "adminSocket" "/state/admin.sock" "netAdmin" $values.shield) | indent 10 | trim }}
          {{- with $values.extraEnv }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: token, mountPath: /token, readOnly: true}
      volumes:
        - {name: state, emptyDir: {}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: hookway, path: token}
{{- if .Values.gateway.enabled }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hookway.metadata" (dict "root" . "name" $account "component" "agent") | nindent 2 }}
{{- include "hookway.grant" (dict "root" . "account" $account "name" "agent" "namespace" .Release.Namespace "rules" (include "hookway.rules.agent" .)) }}
{{- end }}
{{- end }}
