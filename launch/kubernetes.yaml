# A TP8 vLLM server with fiar, on two GB200 nodes of 4 GPUs.
# Linted, but never run. See docs/operating.md. Change the three lines marked "yours".
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata:
  name: fiar
spec:
  numNodes: 0 # start each pod at once: the ranks wait for each other themselves
  channel:
    resourceClaimTemplate:
      name: fiar-imex-channel
---
# Gives the pods the names fiar-0.fiar and fiar-1.fiar.
apiVersion: v1
kind: Service
metadata:
  name: fiar
spec:
  clusterIP: None
  publishNotReadyAddresses: true # they must find each other to become ready
  selector:
    app: fiar
---
apiVersion: v1
kind: Service
metadata:
  name: fiar-api
spec:
  selector:
    statefulset.kubernetes.io/pod-name: fiar-0
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fiar
spec:
  serviceName: fiar
  replicas: 2
  # The pods are one server, so they start together and are never replaced one at a time.
  podManagementPolicy: Parallel
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels:
      app: fiar
  template:
    metadata:
      labels:
        app: fiar
    spec:
      enableServiceLinks: false # a Service called vllm would set VLLM_PORT
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: nvidia.com/gpu.clique # one NVLink domain
              labelSelector:
                matchLabels:
                  app: fiar
      resourceClaims:
        - name: imex-channel
          resourceClaimTemplateName: fiar-imex-channel
      containers:
        - name: vllm
          image: fiar-vllm:local # yours, from launch/Containerfile
          command:
            - /opt/fiar/launch/vllm.sh
            - fiar-0.fiar,fiar-1.fiar
            - "4"
            - /models/target # yours; a drafter and vLLM's arguments may follow
          env:
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          resources:
            limits:
              nvidia.com/gpu: 4
            claims:
              - name: imex-channel
          readinessProbe:
            timeoutSeconds: 5
            exec: # only the first pod serves HTTP
              command: [sh, -c, '[ "$HOSTNAME" != fiar-0 ] || curl -fs localhost:8000/health']
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: true
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: models # yours, which both nodes can mount
        - name: shared-memory # the default of 64 MiB is too small for vLLM
          emptyDir:
            medium: Memory
