# The volume of the job zen-coder-flash-infiniband. Apply this once. Deleting it deletes the run and its checkpoints.
#
# Written by `make manifests`, from: trainer k8s render-claim zen-coder-flash-infiniband --nodes 2 --pool nebius
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: zen-coder-flash-infiniband
  labels:
    app.kubernetes.io/instance: zen-coder-flash-infiniband
    app.kubernetes.io/managed-by: recipe-trainer
spec:
  accessModes:
  - ReadWriteMany
  resources:
    requests:
      storage: 500Gi
  storageClassName: csi-mounted-fs-path-sc
