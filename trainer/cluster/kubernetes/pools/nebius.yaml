# Nebius: platform gpu-h200-sxm, preset 8gpu-128vcpu-1600gb, driver preset cuda13.0.
node_labels:
  node.kubernetes.io/instance-type: [gpu-h200-sxm]
gpus: 8
cpus: 108
memory_gib: 1100
shared_storage_class: csi-mounted-fs-path-sc
infiniband:                         # the node group must belong to a GPU cluster
  resources: {rdma/shared_device: 1}
  env: {NCCL_IB_HCA: mlx5, NCCL_SOCKET_IFNAME: eth0}
