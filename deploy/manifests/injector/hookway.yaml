# Made by `make manifests` from deploy/helm/hookway/uses/injector.yaml. Edit the chart instead.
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
  name: hookway-chart-injector
  labels:
    app.kubernetes.io/name: hookway
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], verbs: [create]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [hookway-injector]
    verbs: [list, update, watch]
  # This role owns the registration, so the two are removed together.
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [hookway-chart-injector], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hookway-chart-injector
  labels:
    app.kubernetes.io/name: hookway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hookway-chart-injector}
subjects:
  - {kind: ServiceAccount, name: hookway-chart-server, namespace: "hookway-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hookway-chart-injector
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [hookway-ca], verbs: [get, list, update, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, delete, list, patch, watch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  # The injector registers its webhook once its Service has a ready endpoint.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hookway-chart-injector
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hookway-chart-injector}
subjects:
  - {kind: ServiceAccount, name: hookway-chart-server, namespace: "hookway-system"}
---
apiVersion: v1
kind: Service
metadata:
  name: hookway-injector
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: server
spec:
  selector:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: server
  ports:
    - {name: https, port: 443, targetPort: injector}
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
            - "--role=injector"
            - "--injector-listen=:9443"
            - "--injector-service=hookway-injector"
            - "--injector-owner=hookway-chart-injector"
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
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: HOOKWAY_OWN_POD, value: $(POD_NAME)/$(POD_UID)}
          ports:
            - {name: admin, containerPort: 15020}
            - {name: injector, containerPort: 9443}
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: state, mountPath: /state}
      volumes:
        - {name: state, emptyDir: {}}
