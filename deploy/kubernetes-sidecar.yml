# A sidecar gateway in each pod. Its state is deleted with the pod, so do not defer writes here.
apiVersion: v1
kind: ConfigMap
metadata: { name: app-seawall }
data:
  seawall.toml: |
    listen = "0.0.0.0:8080"
    admin = "0.0.0.0:9090"
    state_dir = "/var/lib/seawall/state"
    workers = 1
    drain = { delay = "10s", deadline = "30s" }

    [upstream.app]
    endpoints = ["127.0.0.1:3000"]

    [[route]]
    upstream = "app"
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: app }
spec:
  replicas: 3
  selector: { matchLabels: { app: app } }
  template:
    metadata:
      labels: { app: app }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      terminationGracePeriodSeconds: 45
      containers:
        - name: app
          image: app:1.0
          readinessProbe: { tcpSocket: { port: 3000 }, periodSeconds: 2 }
          # The service must keep running until the gateway has drained.
          lifecycle: { preStop: { sleep: { seconds: 30 } } }
        - name: seawall
          image: seawall:0.1.0
          ports: [{ name: http, containerPort: 8080 }, { name: admin, containerPort: 9090 }]
          livenessProbe: { httpGet: { path: /livez, port: admin }, periodSeconds: 10, timeoutSeconds: 5 }
          readinessProbe: { httpGet: { path: /readyz, port: admin }, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 2 }
          resources: { requests: { cpu: 100m, memory: 64Mi }, limits: { memory: 512Mi } }
          securityContext: { runAsNonRoot: true, allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          volumeMounts: [{ name: config, mountPath: /etc/seawall }, { name: state, mountPath: /var/lib/seawall }]
      volumes: [{ name: config, configMap: { name: app-seawall } }, { name: state, emptyDir: {} }]
---
apiVersion: v1
kind: Service
metadata: { name: app }
spec:
  selector: { app: app }
  ports: [{ port: 80, targetPort: http }]
