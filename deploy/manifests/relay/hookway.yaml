# Made by `make manifests` from deploy/helm/hookway/uses/relay.yaml. Edit the chart instead.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hookway-relay
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: relay
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: hookway
      app.kubernetes.io/component: relay
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hookway-chart-relay
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: relay
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hookway-chart-relay
  labels:
    app.kubernetes.io/name: hookway
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
rules:
  - {apiGroups: [""], resources: [services], verbs: [list, patch, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [create, delete, list, patch, watch]}
  - {apiGroups: [""], resources: [namespaces, nodes], verbs: [list, watch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [list, patch, watch]
  # The canary's registration.
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], verbs: [create, delete]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, patch, watch]}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list, patch, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hookway-chart-relay
  labels:
    app.kubernetes.io/name: hookway
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hookway-chart-relay}
subjects:
  - {kind: ServiceAccount, name: hookway-chart-relay, namespace: "hookway-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hookway-chart-relay
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
rules:
  - {apiGroups: [""], resources: [services], verbs: [create, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, delete, get, list, patch, update, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hookway-chart-relay
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hookway-chart-relay}
subjects:
  - {kind: ServiceAccount, name: hookway-chart-relay, namespace: "hookway-system"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hookway-relay
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: relay
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  replicas: 2
  # Only one replica fits on a node, so a rollout must not wait for a spare node.
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  # This gives the controller time to add a new replica to the EndpointSlices, before the next one is stopped.
  minReadySeconds: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: hookway
      app.kubernetes.io/component: relay
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hookway
        app.kubernetes.io/component: relay
    spec:
      serviceAccountName: hookway-chart-relay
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
      priorityClassName: "system-cluster-critical"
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
            - --admin-listen=127.0.0.1:15022
            - "--role=proxy"
            - "--route=direct"
            - "--egress-socket=off"
            - "--drain-timeout=6s"
            - "--advertise=$(NODE_IP)"
            - "--relay-listen=:15444"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 20m
              memory: 64Mi
          readinessProbe:
            httpGet: {path: /readyz, port: 15022, host: 127.0.0.1}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: 15022, host: 127.0.0.1}
            timeoutSeconds: 5
            failureThreshold: 6
          env:
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          ports:
            - {name: relay, containerPort: 15444}
          volumeMounts:
            - {name: state, mountPath: /state}
      volumes:
        - {name: state, emptyDir: {}}
