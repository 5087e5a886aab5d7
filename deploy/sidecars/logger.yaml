# A pod annotated `hookway.dev/inject: logger` gets a container that ships what the others write to
# /var/log/app/app.log to its own standard output. Annotate a Job's pod `hookway.dev/native: "true"` too.
name: logger
containers:
  - name: logger
    image: busybox:1.37
    command: [tail, -F, /var/log/app/app.log]
    securityContext:
      runAsNonRoot: true
      runAsUser: 65534
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
volumes:
  - name: app-logs
    emptyDir: {}
volumeMounts:
  - name: app-logs
    mountPath: /var/log/app
