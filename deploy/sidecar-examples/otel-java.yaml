# yaml-language-server: $schema=../sidecar.schema.json
#
# Every pod with the label runtime=java gets OpenTelemetry's Java agent. An init container copies the agent into a
# volume, and the JVM loads it besides whatever the app already has in JAVA_TOOL_OPTIONS.
name: otel-java
autoInject: {podSelector: {matchLabels: {runtime: java}}}
template: true
# The app's own init containers get the variable too, so the agent must be there before they start.
position: first
initContainers:
  - name: otel-java
    image: ghcr.io/open-telemetry/opentelemetry-operator/autoinstrumentation-java:2.10.0
    command: [cp, /javaagent.jar, /otel/javaagent.jar]
    volumeMounts: [{name: otel-java, mountPath: /otel}]
    securityContext:
      runAsNonRoot: true
      runAsUser: 65534
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: otel-java, emptyDir: {}}
appContainers:
  - volumeMounts: [{name: otel-java, mountPath: /otel, readOnly: true}]
    env:
      - {name: OTEL_POD_NAME, position: first, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      - {name: JAVA_TOOL_OPTIONS, value: "-javaagent:/otel/javaagent.jar", merge: append}
      - name: OTEL_RESOURCE_ATTRIBUTES
        value: k8s.namespace.name={{ namespace }},k8s.pod.name=$(OTEL_POD_NAME)
        merge: append
        separator: ","
      - name: OTEL_SERVICE_NAME
        value: "{{ labels['app.kubernetes.io/name'] | default(labels.app) | default(serviceAccountName) }}"
        merge: keep
      - name: OTEL_EXPORTER_OTLP_ENDPOINT
        value: "{{ values.otelEndpoint | default('http://otel-collector.observability.svc:4318') }}"
        merge: keep
