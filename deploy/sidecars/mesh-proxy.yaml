# A service mesh's proxy, to show what templates can do. Each pod can tune it by annotation.
name: mesh-proxy
template: true
native: true
mountToken: true
labels:
  mesh.example/proxied: "true"
initContainers:
  # Only on request, because it takes the pod out of the restricted Pod Security level.
  - $if: annotations['mesh.example/intercept'] is defined
    name: mesh-setup
    image: &image "{{ annotations['mesh.example/image'] | default(values.meshImage) | default('mesh.example/proxy:1') }}"
    args:
      - intercept
      - --mode={{ annotations['mesh.example/intercept'] }}
      - $for: port in (annotations['mesh.example/skip-ports'] | default('') | split(','))
        $if: port
        $value: --skip-port={{ port | trim }}
    securityContext:
      runAsUser: 0
      runAsNonRoot: false
      capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
containers:
  - name: mesh-proxy
    image: *image
    args:
      - serve
      - --inbound-ports={{ ports | map(attribute='containerPort') | join(',') }}
      - $if: annotations['mesh.example/log-level'] is defined
        $value: --log-level={{ annotations['mesh.example/log-level'] }}
    env:
      - {name: MESH_IDENTITY, value: "{{ serviceAccountName }}.{{ namespace }}"}
      - {name: MESH_LABELS, value: "{{ labels | tojson }}"}
    resources:
      requests:
        cpu: "{{ annotations['mesh.example/cpu'] | default('100m') }}"
      limits:
        $if: annotations['mesh.example/memory'] is defined
        memory: "{{ annotations['mesh.example/memory'] }}"
    securityContext:
      runAsNonRoot: true
      runAsUser: "{{ values.meshUser | default(1337) }}"
      allowPrivilegeEscalation: false
      seccompProfile: {type: RuntimeDefault}
      capabilities:
        drop: [ALL]
        add:
          $if: annotations['mesh.example/intercept'] | default('') == 'transparent'
          $value: [NET_ADMIN]
    volumeMounts:
      - {name: mesh-identity, mountPath: /etc/mesh, readOnly: true}
volumes:
  - name: mesh-identity
    secret: {secretName: "mesh.{{ serviceAccountName }}", optional: true}
