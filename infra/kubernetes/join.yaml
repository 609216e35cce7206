# Join workers keep no state. More of them than input partitions sit idle.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clickloom-join
spec:
  replicas: 2
  selector:
    matchLabels: {app: clickloom-join}
  template:
    metadata:
      labels: {app: clickloom-join}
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
      containers:
        - name: join
          image: clickloom:0.2.0
          command: [clickloom, worker, --cluster, --role, join, --metrics-host, 0.0.0.0, --metrics-port, "9464"]
          envFrom:
            - secretRef: {name: clickloom, optional: true}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: settings, mountPath: /project/clickloom.toml, subPath: clickloom.toml}
          ports: [{name: worker-metrics, containerPort: 9464}]
          resources: {requests: {cpu: "1", memory: 1Gi}}
      volumes:
        - {name: settings, configMap: {name: clickloom}}
