# Made by `make manifests` from deploy/helm/hookway/uses/agents.yaml. Edit the chart instead.
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hookway-agent
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: agent
spec:
  # A node's old agent is stopped only once its new one is ready, so the node is never without a tunnel.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 10%}
  # An agent is ready as soon as it has one tunnel. This gives it time to connect to the other gateways.
  minReadySeconds: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: hookway
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hookway
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: hookway-agent
      # The agent reaches the kubelet on loopback, and needs no CNI and no cluster DNS.
      hostNetwork: true
      dnsPolicy: Default
      # The variables that describe a Service named hookway-… could be taken for settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      priorityClassName: "system-node-critical"
      containers:
        - name: hookway
          image: "localhost/hookway:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [hookway]
          args:
            - --namespace=hookway-system
            - "--cluster-domain=cluster.local"
            - --log-level=info
            - --log-format=text
            - --state-dir=/state/hookway
            - --admin-listen=127.0.0.1:15021
            - --admin-socket=/state/admin.sock
            - "--role=agent"
            - "--token-file=/token/token"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 10m
              memory: 128Mi
          readinessProbe:
            exec: {command: [hookway, probe, readyz, /state/admin.sock]}
            periodSeconds: 5
            timeoutSeconds: 2
          livenessProbe:
            exec: {command: [hookway, probe, healthz, /state/admin.sock]}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: token, mountPath: /token, readOnly: true}
      volumes:
        - {name: state, emptyDir: {}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: hookway, path: token}
