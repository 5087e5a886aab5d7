{{- if .Values.dns.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "hookway.metadata" (dict "root" . "name" "hookway-dns" "component" "server") | nindent 2 }}
spec:
  {{- with .Values.dns.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  selector:
    {{- include "hookway.labels" "server" | nindent 4 }}
  ports:
    - {name: dns, port: 53, protocol: UDP, targetPort: dns}
    - {name: dns-tcp, port: 53, protocol: TCP, targetPort: dns-tcp}
{{- include "hookway.grant" (dict "root" . "account" "hookway-chart-server" "name" "dns" "rules" (include "hookway.rules.dns" .)) }}
{{- if or .Values.dns.hosts .Values.dns.upstreamCA }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hookway.metadata" (dict "root" . "name" "hookway-chart-dns" "component" "server") | nindent 2 }}
data:
  hosts: {{ toJson (default "" .Values.dns.hosts) }}
  upstream-ca.crt: {{ toJson (default "" .Values.dns.upstreamCA) }}
{{- end }}
{{- end }}
