# broker.yaml with TLS: kubectl apply -k deploy/kubernetes
# Needs the Secret `broker-tls` as well: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [broker.yaml]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: broker
      spec:
        template:
          metadata:
            annotations:
              prometheus.io/scheme: https
          spec:
            containers:
              - name: broker
                env:
                  - { name: BROKER_TLS_CERT, value: /etc/broker/tls/tls.crt }
                  - { name: BROKER_TLS_KEY, value: /etc/broker/tls/tls.key }
                  - { name: BROKER_TLS_CA, value: /etc/broker/tls/ca.crt }
                  # "true" while a running cluster changes to TLS.
                  - { name: BROKER_TLS_OPTIONAL, value: "false" }
                  - { name: BROKER_CA_FILE, value: /etc/broker/tls/ca.crt }
                  - name: BROKER_URL
                    value: brokers://$(BROKER_DEFAULT_USER):$(BROKER_DEFAULT_PASSWORD)@127.0.0.1:7670/
                # The kubelet checks no certificate, so an expired one restarts no pod.
                startupProbe: { httpGet: { scheme: HTTPS } }
                livenessProbe: { httpGet: { scheme: HTTPS } }
                readinessProbe: { httpGet: { scheme: HTTPS } }
                # With a subPath, the files would not follow the Secret.
                volumeMounts:
                  - { name: tls, mountPath: /etc/broker/tls, readOnly: true }
            volumes:
              - name: tls
                secret: { secretName: broker-tls, defaultMode: 0440 }
