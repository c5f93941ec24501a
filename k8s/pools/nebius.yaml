# zen-coder-flash on one 8×H200 node of Nebius.
#
# The image is the latest that `make build` has left on the node. To name your registry, and the image by its content:
#   make push REGISTRY=registry.example.com/team
#   sed "s|: recipe-trainer:0.2.0$|: $(make -s image-name REGISTRY=registry.example.com/team)|" k8s/pools/nebius.yaml | kubectl apply -f -
# The recipe's data is private, so the namespace needs a secret. WANDB_API_KEY is optional.
#   kubectl create secret generic trainer-secrets --from-literal=HF_TOKEN=... --from-literal=WANDB_API_KEY=...
# `kubectl delete -f` on this file deletes the claim, and the run on it. `trainer k8s delete` keeps both.
#
# Written by `make manifests`, from: trainer k8s render zen-coder-flash --pool nebius
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: zen-coder-flash
  labels:
    app.kubernetes.io/instance: zen-coder-flash
    app.kubernetes.io/managed-by: recipe-trainer
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: "500Gi"
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: zen-coder-flash
  labels:
    app.kubernetes.io/instance: zen-coder-flash
    app.kubernetes.io/managed-by: recipe-trainer
  annotations:
    recipe-trainer/run: runs/zen-coder-flash
spec:
  nprocPerNode: "8"
  runPolicy:
    cleanPodPolicy: Running
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels:
            sidecar.istio.io/inject: 'false'
            app.kubernetes.io/instance: zen-coder-flash
            app.kubernetes.io/managed-by: recipe-trainer
          annotations:
            sidecar.istio.io/inject: 'false'
        spec:
          containers:
          - name: pytorch
            image: recipe-trainer:0.2.0
            args:
            - train
            - zen-coder-flash
            ports:
            - name: pytorchjob-port
              containerPort: 23456
            workingDir: /workspace
            env:
            - name: HF_HOME
              value: /workspace/cache/huggingface
            - name: TRAINER_CACHE
              value: /workspace/cache/recipe-trainer
            - name: TRAINER_IMAGE
              value: recipe-trainer:0.2.0
            - name: TRAINER_SECRET_NAME
              value: trainer-secrets
            - name: TRAINER_GPUS
              value: "8"
            - name: TRAINER_NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: trainer-secrets
                  key: HF_TOKEN
                  optional: true
            - name: WANDB_API_KEY
              valueFrom:
                secretKeyRef:
                  name: trainer-secrets
                  key: WANDB_API_KEY
                  optional: true
            resources:
              requests:
                cpu: "108"
                memory: "1100Gi"
                nvidia.com/gpu: "8"
              limits:
                memory: "1100Gi"
                nvidia.com/gpu: "8"
            volumeMounts:
            - name: workspace
              mountPath: /workspace
            - name: shm
              mountPath: /dev/shm
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            terminationMessagePolicy: FallbackToLogsOnError
          volumes:
          - name: workspace
            persistentVolumeClaim:
              claimName: zen-coder-flash
          - name: shm
            emptyDir:
              medium: Memory
              sizeLimit: "64Gi"
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                - matchExpressions:
                  - key: node.kubernetes.io/instance-type
                    operator: In
                    values:
                    - gpu-h200-sxm
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
          terminationGracePeriodSeconds: 600
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          automountServiceAccountToken: false
          enableServiceLinks: false
