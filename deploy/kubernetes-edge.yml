# Gateways in front of a service. Each has a persistent volume, for deferred writes and error budgets.
apiVersion: v1
kind: ConfigMap
metadata: { name: seawall }
data:
  seawall.toml: |
    listen = "0.0.0.0:8080"
    admin = "0.0.0.0:9090"
    state_dir = "/var/lib/seawall/state"
    # The default is one per core of the node. Keep it equal to the CPU request.
    workers = 1
    # Load balancers detect a terminating pod only after a delay.
    drain = { delay = "10s", deadline = "40s" }

    [upstream.app]
    # A headless Service (clusterIP: None), so that Seawall balances and runs outlier detection per pod.
    endpoints = ["app:3000"]

    [[route]]
    upstream = "app"
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: seawall }
spec:
  replicas: 3
  serviceName: seawall
  podManagementPolicy: Parallel
  selector: { matchLabels: { app: seawall } }
  template:
    metadata:
      labels: { app: seawall }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: { app: seawall } }
      containers:
        - name: seawall
          image: seawall:0.1.0
          ports: [{ name: http, containerPort: 8080 }, { name: admin, containerPort: 9090 }]
          livenessProbe: { httpGet: { path: /livez, port: admin }, periodSeconds: 10, timeoutSeconds: 5 }
          readinessProbe: { httpGet: { path: /readyz, port: admin }, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 2 }
          resources: { requests: { cpu: "1", memory: 512Mi }, limits: { memory: 1Gi } }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          volumeMounts: [{ name: config, mountPath: /etc/seawall }, { name: state, mountPath: /var/lib/seawall }]
      volumes: [{ name: config, configMap: { name: seawall } }]
  volumeClaimTemplates:
    - metadata: { name: state }
      spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 5Gi } } }
---
apiVersion: v1
kind: Service
metadata: { name: seawall }
spec:
  type: LoadBalancer
  # Preserves the client source IP.
  externalTrafficPolicy: Local
  selector: { app: seawall }
  ports: [{ port: 80, targetPort: http }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: seawall }
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: seawall } }
