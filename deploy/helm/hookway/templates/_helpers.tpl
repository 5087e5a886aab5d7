{{/*
Names are fixed, since a cluster has one registration and one CA. Those of ServiceAccounts and RBAC objects begin with
hookway-chart-, which keeps them apart from the ones that an install on hosts makes.
*/}}

{{/* The labels of a component, which also select its pods. */}}
{{- define "hookway.labels" -}}
app.kubernetes.io/name: hookway
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* An object's metadata. Takes the root context, a name and a component. */}}
{{- define "hookway.metadata" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "hookway.labels" .component | nindent 2 }}
{{- end }}

{{/* Marks an object that other people's webhooks depend on, and that must therefore outlive the release. */}}
{{- define "hookway.kept" -}}
annotations:
  helm.sh/resource-policy: keep
  argocd.argoproj.io/sync-options: Prune=false,Delete=false
  kustomize.toolkit.fluxcd.io/prune: disabled
{{- end }}

{{/* The Deployment's roles, separated by commas. Empty if there is no Deployment. */}}
{{- define "hookway.serverRoles" -}}
{{- $roles := list }}
{{- if .Values.dns.enabled }}{{ $roles = append $roles "dns" }}{{ end }}
{{- if .Values.gateway.enabled }}{{ $roles = append $roles "proxy" }}{{ end }}
{{- if .Values.injector.enabled }}{{ $roles = append $roles "injector" }}{{ end }}
{{- join "," $roles }}
{{- end }}

{{/*
Gateways on hosts enrol only hookway-agent, which their install makes. With a gateway of its own, the chart needs no such
install. A certificate from either kind of gateway is good at both.
*/}}
{{- define "hookway.agentAccount" -}}
{{ ternary "hookway-chart-agent" "hookway-agent" .Values.gateway.enabled }}
{{- end }}

{{/* A pod template's metadata. Takes a component and its values. */}}
{{- define "hookway.podMetadata" -}}
labels:
  {{- include "hookway.labels" .component | nindent 2 }}
{{- with .values.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* What every pod's spec has. Takes the root and a component's values. */}}
{{- define "hookway.pod" -}}
# The variables that describe a Service named hookway-… could be taken for settings.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
nodeSelector:
  {{- toYaml (merge (dict) .values.nodeSelector (dict "kubernetes.io/os" "linux")) | nindent 2 }}
{{- with .values.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
What every container has. Takes the root, a component's values, its args, and the port and perhaps the host of its admin
server. The pod needs a volume named state, to mount at /state. With an adminSocket the probes go there, since two pods on
one node's network cannot both have the port, and the new one must not be judged by the old one's answers. With
netAdmin, the container gets that capability.
*/}}
{{- define "hookway.container" -}}
{{- $all := .root.Values -}}
name: hookway
image: {{ printf "%s:%s" $all.image.repository ($all.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $all.image.pullPolicy }}
command: [hookway]
args:
  - --namespace={{ .root.Release.Namespace }}
  - {{ print "--cluster-domain=" $all.clusterDomain | quote }}
  - --log-level={{ $all.logLevel }}
  - --log-format={{ $all.logFormat }}
  - --state-dir=/state/hookway
  - --admin-listen={{ .adminHost }}:{{ .adminPort }}
  {{- with .adminSocket }}
  - --admin-socket={{ . }}
  {{- end }}
  {{- range concat .args .values.extraArgs }}
  - {{ quote . }}
  {{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  {{- if .netAdmin }}
  # Kubernetes gives an added capability only to a process that runs as root.
  runAsNonRoot: false
  runAsUser: 0
  capabilities: {drop: [ALL], add: [NET_ADMIN]}
  {{- else }}
  capabilities: {drop: [ALL]}
  {{- end }}
resources:
  {{- toYaml .values.resources | nindent 2 }}
readinessProbe:
  {{- if .adminSocket }}
  exec: {command: [hookway, probe, readyz, {{ .adminSocket }}]}
  periodSeconds: 5
  {{- else }}
  httpGet: {path: /readyz, port: {{ .adminPort }}{{ with .adminHost }}, host: {{ . }}{{ end }}}
  periodSeconds: 2
  {{- end }}
  timeoutSeconds: 2
livenessProbe:
  {{- if .adminSocket }}
  exec: {command: [hookway, probe, healthz, {{ .adminSocket }}]}
  {{- else }}
  httpGet: {path: /healthz, port: {{ .adminPort }}{{ with .adminHost }}, host: {{ . }}{{ end }}}
  {{- end }}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{/*
A role and its binding, both named hookway-chart-NAME. Takes a name, rules as YAML, the root and an account. With a
namespace it is a Role there, and otherwise a ClusterRole. With kept, both outlive the release.
*/}}
{{- define "hookway.grant" }}
{{- $kind := ternary "Role" "ClusterRole" (hasKey . "namespace") }}
{{- range $suffix := list "" "Binding" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}{{ $suffix }}
metadata:
  name: hookway-chart-{{ $.name }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    app.kubernetes.io/name: hookway
  {{- if $.kept }}
  {{- include "hookway.kept" $ | nindent 2 }}
  {{- end }}
{{- if $suffix }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: hookway-chart-{{ $.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.account }}, namespace: {{ quote $.root.Release.Namespace }}}
{{- else }}
rules:
  {{- trim $.rules | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
