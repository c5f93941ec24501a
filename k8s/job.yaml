# zen-coder-flash on one 8×H200 node, with no operator.
#
# Once for the namespace: the claim that keeps the run, and a secret, since the recipe's data is private.
#   kubectl apply -f k8s/claims/zen-coder-flash.yaml
#   kubectl create secret generic trainer-secrets --from-literal=HF_TOKEN=... --from-literal=WANDB_API_KEY=...
# WANDB_API_KEY is optional. `kubectl delete -f` on this file keeps the run, and applying it again resumes.
#
# The image is the latest that `make build` has left on the node. To name your registry, and the image by its content:
#   make push REGISTRY=registry.example.com/team
#   sed "s|: recipe-trainer:0.2.0$|: $(make -s image-name REGISTRY=registry.example.com/team)|" k8s/job.yaml | kubectl apply -f -
#
# Written by `make manifests`, from: trainer k8s render zen-coder-flash --kind job
apiVersion: v1
kind: Service
metadata:
  name: zen-coder-flash
  labels:
    app.kubernetes.io/instance: zen-coder-flash
    app.kubernetes.io/managed-by: recipe-trainer
spec:
  clusterIP: None
  selector:
    batch.kubernetes.io/job-name: zen-coder-flash
  publishNotReadyAddresses: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: zen-coder-flash
  labels:
    app.kubernetes.io/instance: zen-coder-flash
    app.kubernetes.io/managed-by: recipe-trainer
  annotations:
    recipe-trainer/run: runs/zen-coder-flash
    recipe-trainer/pool: plain
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  backoffLimitPerIndex: 1000
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
    - action: FailJob
      onExitCodes:
        operator: In
        values:
        - 1
        - 2
  podReplacementPolicy: Failed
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
      - name: trainer
        image: recipe-trainer:0.2.0
        args:
        - train
        - zen-coder-flash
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
        - name: PET_NNODES
          value: '1'
        - name: PET_NPROC_PER_NODE
          value: '8'
        - name: PET_MASTER_ADDR
          value: zen-coder-flash-0.zen-coder-flash
        - name: PET_MASTER_PORT
          value: '29500'
        - name: PET_NODE_RANK
          valueFrom:
            fieldRef:
              fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
        workingDir: /workspace
        resources:
          requests:
            cpu: '64'
            memory: 800Gi
            nvidia.com/gpu: '8'
          limits:
            memory: 800Gi
            nvidia.com/gpu: '8'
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
          sizeLimit: 64Gi
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: nvidia.com/gpu.product
                operator: In
                values:
                - NVIDIA-H200
            - matchExpressions:
              - key: node.kubernetes.io/instance-type
                operator: In
                values:
                - gpu-h200-sxm
                - p5e.48xlarge
                - p5en.48xlarge
            - matchExpressions:
              - key: cloud.google.com/gke-accelerator
                operator: In
                values:
                - nvidia-h200-141gb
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
      subdomain: zen-coder-flash
      restartPolicy: Never
