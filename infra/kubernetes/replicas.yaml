# Each pod holds the whole state. Its containers share the folder and the tables in /dev/shm.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: clickloom
spec:
  serviceName: clickloom
  replicas: 2
  selector:
    matchLabels: {app: clickloom}
  template:
    metadata:
      labels: {app: clickloom}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: init
          image: clickloom:0.2.0
          command: [clickloom, init]
          envFrom:
            - secretRef: {name: clickloom, optional: true}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: project, mountPath: /project}
            - {name: settings, mountPath: /project/clickloom.toml, subPath: clickloom.toml}
      containers:
        - name: worker
          image: clickloom:0.2.0
          command: [clickloom, worker, --cluster, --role, embed, --metrics-host, 0.0.0.0, --metrics-port, "9464"]
          envFrom:
            - secretRef: {name: clickloom, optional: true}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: project, mountPath: /project}
            - {name: settings, mountPath: /project/clickloom.toml, subPath: clickloom.toml}
            - {name: tables, mountPath: /dev/shm}
          ports: [{name: worker-metrics, containerPort: 9464}]
          # Feast's /health answers while the state is empty or restoring, so the pod waits for this too.
          readinessProbe:
            exec: {command: [clickloom, status, --ready]}
            timeoutSeconds: 10
          resources: {requests: {cpu: "2", memory: 3Gi}}
        - name: trainer
          image: clickloom:0.2.0
          command: [clickloom, train, --every, 1h, --metrics-host, 0.0.0.0, --metrics-port, "9465"]
          envFrom:
            - secretRef: {name: clickloom, optional: true}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: project, mountPath: /project}
            - {name: settings, mountPath: /project/clickloom.toml, subPath: clickloom.toml}
            - {name: tables, mountPath: /dev/shm}
          ports: [{name: trainer-metrics, containerPort: 9465}]
          resources: {requests: {cpu: 500m, memory: 2Gi}}
        - name: feast
          image: clickloom:0.2.0
          command: [feast, serve, --host, 0.0.0.0, --port, "6566"]
          envFrom:
            - secretRef: {name: clickloom, optional: true}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: project, mountPath: /project}
            - {name: settings, mountPath: /project/clickloom.toml, subPath: clickloom.toml}
            - {name: tables, mountPath: /dev/shm}
          ports: [{name: feast, containerPort: 6566}]
          readinessProbe: {httpGet: {path: /health, port: feast}}
          resources: {requests: {cpu: "1", memory: 1Gi}}
      volumes:
        - {name: settings, configMap: {name: clickloom}}
        - {name: tables, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
  volumeClaimTemplates:
    - metadata:
        name: project
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 100Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: clickloom
spec:
  selector: {app: clickloom}
  ports: [{name: feast, port: 6566, targetPort: feast}]
---
# Feast's server has no login by default, so only pods with this label may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: clickloom
spec:
  podSelector:
    matchLabels: {app: clickloom}
  ingress:
    - from: [{podSelector: {matchLabels: {clickloom-client: "true"}}}]
      ports: [{port: 6566}]
    - ports: [{port: 9464}, {port: 9465}]
