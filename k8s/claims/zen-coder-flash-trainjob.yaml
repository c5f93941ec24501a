# The volume of the job zen-coder-flash-trainjob. Apply this once. Deleting it deletes the run and its checkpoints.
#
# Written by `make manifests`, from: trainer k8s render-claim zen-coder-flash-trainjob
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: zen-coder-flash-trainjob
  labels:
    app.kubernetes.io/instance: zen-coder-flash-trainjob
    app.kubernetes.io/managed-by: recipe-trainer
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: 500Gi
