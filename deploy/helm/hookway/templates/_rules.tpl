{{/* What each role may do. RBAC cannot limit `create` by name. */}}

{{- define "hookway.rules.services" }}
- {apiGroups: [""], resources: [services], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
{{- end }}

{{- define "hookway.rules.dns" }}
{{- include "hookway.rules.services" . }}
# These are read only where it meets addresses that are not private.
- {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
{{- end }}

{{/* The CA, and the Leases by which its rotation waits for every pod. */}}
{{- define "hookway.rules.ca" }}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [secrets], resourceNames: [hookway-ca], verbs: [get, list, update, watch]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, delete, list, patch, watch]}
{{- end }}

{{- define "hookway.rules.sidecars" }}
- {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
{{- end }}

{{- define "hookway.rules.injector" }}
- {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
- {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], verbs: [create]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [hookway-injector]
  verbs: [list, update, watch]
# This role owns the registration, so the two are removed together.
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [hookway-chart-injector], verbs: [get]}
{{- end }}

{{- define "hookway.rules.injector.namespace" }}
{{- include "hookway.rules.ca" . }}
{{- include "hookway.rules.sidecars" . }}
# The injector registers its webhook once its Service has a ready endpoint.
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
{{- end }}

{{- define "hookway.rules.gateway" }}
{{- include "hookway.rules.services" . }}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
- {apiGroups: [""], resources: [pods], verbs: [list]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
  verbs: [list, watch]
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, watch]}
- {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list, watch]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
- {nonResourceURLs: [/openid/v1/jwks], verbs: [get]}
{{- end }}

{{- define "hookway.rules.gateway.namespace" }}
{{- include "hookway.rules.ca" . }}
- {apiGroups: [""], resources: [secrets], resourceNames: [hookway-egress-ca], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [configmaps], verbs: [create]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [hookway-roots], verbs: [list, update, watch]}
- {apiGroups: [""], resources: [pods], verbs: [get]}
{{- end }}

{{/* The CA of kubelets' client certificates. */}}
{{- define "hookway.rules.gateway.kube-system" }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [list, watch]}
{{- end }}

{{- define "hookway.rules.agent" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [hookway-roots], verbs: [list, watch]}
{{- end }}

{{- define "hookway.rules.relay" }}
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
{{- end }}

{{/* The canary's Service, the dry run that calls it, and the Leases. */}}
{{- define "hookway.rules.relay.namespace" }}
- {apiGroups: [""], resources: [services], verbs: [create, delete]}
- {apiGroups: [""], resources: [configmaps], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, delete, get, list, patch, update, watch]}
{{- end }}
