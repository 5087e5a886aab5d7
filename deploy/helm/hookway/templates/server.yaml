{{- $roles := include "hookway.serverRoles" . }}
{{- if not (or $roles .Values.agent.enabled .Values.relay.enabled) }}
{{- fail "nothing is turned on; give --values with a file from the chart's uses/ directory" }}
{{- end }}
{{- if $roles }}
{{- $values := .Values.server }}
{{- $namespace := .Release.Namespace }}
{{- $args := list (print "--role=" $roles) }}
{{- $hasValues := and .Values.injector.enabled .Values.injector.values }}
{{- $hasDnsFiles := and .Values.dns.enabled (or .Values.dns.hosts .Values.dns.upstreamCA) }}
{{- if $hasValues }}{{ $args = append $args "--sidecar-values=/values/values.json" }}{{ end }}
{{- if .Values.injector.enabled }}
{{- $args = concat $args (list "--injector-listen=:9443" "--injector-service=hookway-injector" "--injector-owner=hookway-chart-injector") }}
{{- range .Values.injector.teamNamespaces }}{{ $args = append $args (print "--team-sidecars=" .) }}{{ end }}
{{- end }}
{{- if .Values.dns.enabled }}
{{- $args = append $args "--dns-listen=:1053" }}
{{- range .Values.dns.upstreams }}{{ $args = append $args (print "--dns-upstream=" .) }}{{ end }}
{{- range .Values.dns.rewrites }}{{ $args = append $args (print "--dns-rewrite=" .) }}{{ end }}
{{- range .Values.dns.allow }}{{ $args = append $args (print "--dns-allow=" .) }}{{ end }}
{{- if .Values.dns.upstreamCA }}{{ $args = append $args "--dns-upstream-ca=/dns/upstream-ca.crt" }}{{ end }}
{{- if .Values.dns.hosts }}{{ $args = append $args "--dns-hosts=/dns/hosts" }}{{ end }}
{{- if .Values.dns.podRecords }}{{ $args = append $args "--dns-pod-records=on" }}{{ end }}
{{- if .Values.dns.queryLog }}{{ $args = append $args "--dns-query-log=on" }}{{ end }}
{{- end }}
{{- if .Values.gateway.enabled }}
{{- $args = concat $args (list "--egress-socket=off" "--egress-listen=:8131" (print "--route=" .Values.gateway.route)) }}
{{- $args = append $args (print "--agent-service-account=" (include "hookway.agentAccount" .)) }}
{{- $service := printf "hookway-egress.%s.svc" $namespace }}
{{- range concat (list $service (print $service "." .Values.clusterDomain)) .Values.gateway.names }}
{{- $args = append $args (print "--egress-name=" .) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hookway.metadata" (dict "root" . "name" "hookway-chart-server" "component" "server") | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "hookway.metadata" (dict "root" . "name" "hookway" "component" "server") | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  selector:
    matchLabels:
      {{- include "hookway.labels" "server" | nindent 6 }}
  template:
    metadata:
      {{- include "hookway.podMetadata" (dict "component" "server" "values" $values) | nindent 6 }}
    spec:
      serviceAccountName: hookway-chart-server
      {{- include "hookway.pod" (dict "root" . "values" $values) | nindent 6 }}
      {{- if .Values.dns.enabled }}
      # The cluster's resolver may be this very pod.
      dnsPolicy: Default
      {{- end }}
      terminationGracePeriodSeconds: {{ add $values.stopDelaySeconds 25 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "hookway.labels" "server" | nindent 14 }}
      containers:
        - {{ include "hookway.container" (dict "root" . "values" $values "args" $args "adminHost" "" "adminPort" 15020) | indent 10 | trim }}
          {{- if or .Values.injector.enabled .Values.gateway.enabled }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: HOOKWAY_OWN_POD, value: $(POD_NAME)/$(POD_UID)}
          {{- end }}
          ports:
            - {name: admin, containerPort: 15020}
            {{- if .Values.injector.enabled }}
            - {name: injector, containerPort: 9443}
            {{- end }}
            {{- if .Values.dns.enabled }}
            - {name: dns, containerPort: 1053, protocol: UDP}
            - {name: dns-tcp, containerPort: 1053, protocol: TCP}
            {{- end }}
            {{- if .Values.gateway.enabled }}
            - {name: egress, containerPort: 8131}
            - {name: tunnel, containerPort: 15443}
            {{- end }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ $values.stopDelaySeconds }}}
          volumeMounts:
            - {name: state, mountPath: /state}
            {{- if $hasValues }}
            - {name: values, mountPath: /values, readOnly: true}
            {{- end }}
            {{- if $hasDnsFiles }}
            - {name: dns, mountPath: /dns, readOnly: true}
            {{- end }}
      volumes:
        - {name: state, emptyDir: {}}
        {{- if $hasValues }}
        - {name: values, configMap: {name: hookway-chart-values}}
        {{- end }}
        {{- if $hasDnsFiles }}
        - {name: dns, configMap: {name: hookway-chart-dns}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "hookway.metadata" (dict "root" . "name" "hookway" "component" "server") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "hookway.labels" "server" | nindent 6 }}
{{- end }}
