# Made by `make manifests` from deploy/helm/hookway/uses/gateway.yaml. Edit the chart instead.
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
  name: hookway-chart-agent
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: agent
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
  name: hookway-chart-gateway
  labels:
    app.kubernetes.io/name: hookway
rules:
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [list, watch]
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, watch]}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  - {nonResourceURLs: [/openid/v1/jwks], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hookway-chart-gateway
  labels:
    app.kubernetes.io/name: hookway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hookway-chart-gateway}
subjects:
  - {kind: ServiceAccount, name: hookway-chart-server, namespace: "hookway-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hookway-chart-agent
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [hookway-roots], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hookway-chart-gateway
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [hookway-ca], verbs: [get, list, update, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, delete, list, patch, watch]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [hookway-egress-ca], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [hookway-roots], verbs: [list, update, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hookway-chart-client-ca
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hookway
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hookway-chart-agent
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hookway-chart-agent}
subjects:
  - {kind: ServiceAccount, name: hookway-chart-agent, namespace: "hookway-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hookway-chart-gateway
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hookway-chart-gateway}
subjects:
  - {kind: ServiceAccount, name: hookway-chart-server, namespace: "hookway-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hookway-chart-client-ca
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hookway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hookway-chart-client-ca}
subjects:
  - {kind: ServiceAccount, name: hookway-chart-server, namespace: "hookway-system"}
---
apiVersion: v1
kind: Service
metadata:
  name: hookway-egress
  namespace: "hookway-system"
  labels:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: server
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: hookway
    app.kubernetes.io/component: server
  ports:
    - {name: egress, port: 8131, targetPort: egress}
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
      serviceAccountName: hookway-chart-agent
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
            - "--role=proxy"
            - "--egress-socket=off"
            - "--egress-listen=:8131"
            - "--route=auto"
            - "--agent-service-account=hookway-chart-agent"
            - "--egress-name=hookway-egress.hookway-system.svc"
            - "--egress-name=hookway-egress.hookway-system.svc.cluster.local"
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
            - {name: egress, containerPort: 8131}
            - {name: tunnel, containerPort: 15443}
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: state, mountPath: /state}
      volumes:
        - {name: state, emptyDir: {}}
