# The volume of the job zen-coder-flash. Apply this once. Deleting it deletes the run and its checkpoints.
#
# Written by `make manifests`, from: trainer k8s render-claim zen-coder-flash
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
      storage: 500Gi
