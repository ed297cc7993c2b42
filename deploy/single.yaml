# One server with a volume. Untested: this has never been applied to a Kubernetes cluster.
# It needs your image, and a secret with the configuration, the tokens, and a certificate for the
# service's name. Beyond loopback the server needs `tls`, or --insecure where a mesh encrypts.
#   kubectl create secret generic fuseboard --from-file=server.yaml --from-file=deploy.token \
#     --from-file=shop.token --from-file=server.pem --from-file=server.key
apiVersion: v1
kind: Service
metadata:
  name: fuseboard
spec:
  selector: { app: fuseboard }
  ports: [{ port: 7117 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fuseboard
spec:
  serviceName: fuseboard
  replicas: 1 # A second would be a separate board. See cluster.yaml.
  selector:
    matchLabels: { app: fuseboard }
  template:
    metadata:
      labels: { app: fuseboard }
    spec:
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 7117 }
      containers:
        - name: fuseboard
          image: fuseboard
          ports: [{ containerPort: 7117 }]
          readinessProbe:
            tcpSocket: { port: 7117 }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: config, mountPath: /etc/fuseboard, readOnly: true }
      volumes:
        - name: config
          secret: { secretName: fuseboard }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 5Gi }
