# Three servers on an etcd of yours. Untested: this has never been applied to a Kubernetes cluster.
# It needs your image, your etcd's address, and a secret with the configuration, the tokens and TLS:
#   kubectl create secret generic fuseboard --from-file=server.yaml --from-file=deploy.token \
#     --from-file=shop.token --from-file=server.pem --from-file=server.key --from-file=ca.pem
# The certificate must hold the names `fuseboard` and `*.fuseboard-servers.NAMESPACE.svc`, and
# `tls.peer_ca` must name ca.pem. Where a mesh encrypts instead, add --insecure and advertise http://.
apiVersion: v1
kind: Service
metadata:
  name: fuseboard
spec:
  selector: { app: fuseboard }
  ports: [{ port: 7117 }]
---
# Gives each server a name of its own, which a certificate can hold.
apiVersion: v1
kind: Service
metadata:
  name: fuseboard-servers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: fuseboard }
  ports: [{ port: 7117 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fuseboard
spec:
  serviceName: fuseboard-servers
  podManagementPolicy: Parallel
  replicas: 3
  selector:
    matchLabels: { app: fuseboard }
  template:
    metadata:
      labels: { app: fuseboard }
    spec:
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: fuseboard }
      containers:
        - name: fuseboard
          image: fuseboard
          args:
            - serve
            - --config=/etc/fuseboard/server.yaml
            - --etcd=http://etcd-0.etcd:2379,http://etcd-1.etcd:2379,http://etcd-2.etcd:2379
            - --advertise=https://$(POD_NAME).fuseboard-servers.$(POD_NAMESPACE).svc:7117
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
          ports: [{ containerPort: 7117 }]
          readinessProbe:
            tcpSocket: { port: 7117 }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          volumeMounts:
            - { name: config, mountPath: /etc/fuseboard, readOnly: true }
      volumes:
        - name: config
          secret: { secretName: fuseboard }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fuseboard
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: fuseboard }
