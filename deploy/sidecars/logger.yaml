# A pod annotated `hookway.dev/inject: logger` gets a container that prints what the others write to /var/log/app.
name: logger
containers:
  - name: logger
    image: busybox:1.37
    command: [tail, -F, /var/log/app/app.log]
volumes:
  - name: app-logs
    emptyDir: {}
volumeMounts:
  - name: app-logs
    mountPath: /var/log/app
