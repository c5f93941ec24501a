# zen-coder-flash on two 8×H200 nodes of Nebius, joined by InfiniBand.
# The namespace must allow privileged pods. RDMA pins memory, which takes IPC_LOCK, which only root is
# given. DAC_OVERRIDE lets root write where the image's own user has: in a run, a cache or copied data.
#
# Once for the namespace: the claim that keeps the run, and a secret, since the recipe's data is private.
#   kubectl apply -f k8s/claims/zen-coder-flash-infiniband.yaml
#   kubectl create secret generic trainer-secrets --from-literal=HF_TOKEN=... --from-literal=WANDB_API_KEY=...
# WANDB_API_KEY is optional. `kubectl delete -f` on this file keeps the run, and applying it again resumes.
#
# The image is the latest that `make build` has left on the node. To name your registry, and the image by its content:
#   make push REGISTRY=registry.example.com/team
#   sed "s|: recipe-trainer:0.2.0$|: $(make -s image-name REGISTRY=registry.example.com/team)|" k8s/pytorchjob-infiniband.yaml | kubectl apply -f -
#
# Written by `make manifests`, from: trainer k8s render zen-coder-flash --name zen-coder-flash-infiniband --nodes 2 --pool nebius --infiniband
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: zen-coder-flash-infiniband
  labels:
    app.kubernetes.io/instance: zen-coder-flash-infiniband
    app.kubernetes.io/managed-by: recipe-trainer
  annotations:
    recipe-trainer/run: runs/zen-coder-flash
    recipe-trainer/pool: nebius
spec:
  nprocPerNode: '8'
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
            app.kubernetes.io/instance: zen-coder-flash-infiniband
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
              value: '8'
            - name: NCCL_NET
              value: IB
            - name: NCCL_IB_HCA
              value: mlx5
            - name: NCCL_SOCKET_IFNAME
              value: eth0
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
            - name: HF_ENDPOINT
              valueFrom:
                secretKeyRef:
                  name: trainer-secrets
                  key: HF_ENDPOINT
                  optional: true
            - name: WANDB_API_KEY
              valueFrom:
                secretKeyRef:
                  name: trainer-secrets
                  key: WANDB_API_KEY
                  optional: true
            - name: WANDB_BASE_URL
              valueFrom:
                secretKeyRef:
                  name: trainer-secrets
                  key: WANDB_BASE_URL
                  optional: true
            resources:
              requests:
                cpu: '108'
                memory: 1100Gi
                nvidia.com/gpu: '8'
                rdma/shared_device: '1'
              limits:
                memory: 1100Gi
                nvidia.com/gpu: '8'
                rdma/shared_device: '1'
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
                add:
                - IPC_LOCK
                - DAC_OVERRIDE
            terminationMessagePolicy: FallbackToLogsOnError
          volumes:
          - name: workspace
            persistentVolumeClaim:
              claimName: zen-coder-flash-infiniband
          - name: shm
            emptyDir:
              medium: Memory
              sizeLimit: 64Gi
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
            runAsUser: 0
            runAsGroup: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          automountServiceAccountToken: false
          enableServiceLinks: false
    Worker:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels:
            sidecar.istio.io/inject: 'false'
            app.kubernetes.io/instance: zen-coder-flash-infiniband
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
              value: '8'
            - name: NCCL_NET
              value: IB
            - name: NCCL_IB_HCA
              value: mlx5
            - name: NCCL_SOCKET_IFNAME
              value: eth0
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
            - name: HF_ENDPOINT
              valueFrom:
                secretKeyRef:
                  name: trainer-secrets
                  key: HF_ENDPOINT
                  optional: true
            - name: WANDB_API_KEY
              valueFrom:
                secretKeyRef:
                  name: trainer-secrets
                  key: WANDB_API_KEY
                  optional: true
            - name: WANDB_BASE_URL
              valueFrom:
                secretKeyRef:
                  name: trainer-secrets
                  key: WANDB_BASE_URL
                  optional: true
            resources:
              requests:
                cpu: '108'
                memory: 1100Gi
                nvidia.com/gpu: '8'
                rdma/shared_device: '1'
              limits:
                memory: 1100Gi
                nvidia.com/gpu: '8'
                rdma/shared_device: '1'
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
                add:
                - IPC_LOCK
                - DAC_OVERRIDE
            terminationMessagePolicy: FallbackToLogsOnError
          volumes:
          - name: workspace
            persistentVolumeClaim:
              claimName: zen-coder-flash-infiniband
          - name: shm
            emptyDir:
              medium: Memory
              sizeLimit: 64Gi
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
            runAsUser: 0
            runAsGroup: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          automountServiceAccountToken: false
          enableServiceLinks: false
