# Made by `make manifests` from deploy/helm/hookway/uses/dns.yaml. Edit the chart instead.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hookway
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: server
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: hookway
      app.kubernetes.io/component: server
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hookway-chart-server
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: server
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hookway-chart-dns
  labels:
    app.kubernetes.io/name: hookway
rules:
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  # These are read only where it meets addresses that are not private.
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hookway-chart-dns
  labels:
    app.kubernetes.io/name: hookway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hookway-chart-dns}
subjects:
  - {kind: ServiceAccount, name: hookway-chart-server, namespace: "hookway-system"}
---
apiVersion: v1
kind: Service
metadata:
  name: hookway-dns
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: server
spec:
  selector:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: server
  ports:
    - {name: dns, port: 53, protocol: UDP, targetPort: dns}
    - {name: dns-tcp, port: 53, protocol: TCP, targetPort: dns-tcp}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hookway
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: server
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  selector:
    matchLabels:
      app.kubernetes.io/name: hookway
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hookway
        app.kubernetes.io/component: server
    spec:
      serviceAccountName: hookway-chart-server
      # The variables that describe a Service named hookway-… could be taken for settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      nodeSelector:
        kubernetes.io/os: linux
      # The cluster's resolver may be this very pod.
      dnsPolicy: Default
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: hookway
              app.kubernetes.io/component: server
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
            - --admin-listen=:15020
            - "--role=dns"
            - "--dns-listen=:1053"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 20m
              memory: 288Mi
          readinessProbe:
            httpGet: {path: /readyz, port: 15020}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: 15020}
            timeoutSeconds: 5
            failureThreshold: 6
          ports:
            - {name: admin, containerPort: 15020}
            - {name: dns, containerPort: 1053, protocol: UDP}
            - {name: dns-tcp, containerPort: 1053, protocol: TCP}
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: state, mountPath: /state}
      volumes:
        - {name: state, emptyDir: {}}
