# Three nodes. Needs an image built from deploy/Dockerfile, and the Secret `broker`:
# see docs/deployment.md.

# Gives each pod the name that its peers dial.
apiVersion: v1
kind: Service
metadata:
  name: broker-peers
spec:
  clusterIP: None
  # No node is ready until it has reached the others, so their names must resolve before that.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: mini-broker
  ports:
    - { name: native, port: 7670 }
---
# For clients: only the nodes that can serve.
apiVersion: v1
kind: Service
metadata:
  name: broker
spec:
  selector:
    app.kubernetes.io/name: mini-broker
  ports:
    - { name: native, port: 7670 }
    - { name: amqp, port: 5672 }
    - { name: http, port: 15672 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: broker
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: mini-broker
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: broker
spec:
  replicas: 3
  serviceName: broker-peers
  # Founding needs every pod, and a full restart a majority. Started in order, the first pod would
  # wait for the others to be ready, and they for it.
  podManagementPolicy: Parallel
  # A node is ready before its replicas have caught up. This gives them time in a rolling update.
  minReadySeconds: 30
  selector:
    matchLabels:
      app.kubernetes.io/name: mini-broker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mini-broker
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "15672"
    spec:
      # Otherwise the Service `broker` sets BROKER_PORT=tcp://..., which a node reads as its port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      affinity:
        podAntiAffinity:
          # Two replicas on one machine fail together. Remove this to try it on a single machine.
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: mini-broker
      containers:
        - name: broker
          image: mini-broker:0.2.0
          envFrom:
            - secretRef: { name: broker }
          env:
            - name: BROKER_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: BROKER_ADVERTISE
              value: $(BROKER_NAME).broker-peers:7670
            # The founders. Leave this as it is when scaling up: a later pod joins through them.
            - name: BROKER_PEERS
              value: broker-0.broker-peers:7670,broker-1.broker-peers:7670,broker-2.broker-peers:7670
            - name: BROKER_DISK_FREE_BYTES_MIN
              value: "1000000000"
            # For `kubectl exec broker-0 -- broker status`.
            - name: BROKER_URL
              value: broker://$(BROKER_DEFAULT_USER):$(BROKER_DEFAULT_PASSWORD)@127.0.0.1:7670/
          ports:
            - { name: native, containerPort: 7670 }
            - { name: amqp, containerPort: 5672 }
            - { name: http, containerPort: 15672 }
          # Neither of the probes that restart a pod depends on another pod.
          startupProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # No CPU limit: a throttled node looks dead to its peers.
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/broker }
            # A backup that is uploaded over HTTP waits here while it is checked.
            - { name: uploads, mountPath: /tmp }
      volumes:
        - { name: uploads, emptyDir: {} }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
