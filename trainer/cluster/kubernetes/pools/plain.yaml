# Any 8×H200 node: one labelled by NVIDIA's GPU operator, or by Nebius, GKE or EKS. Default storage class.
node_labels:
  nvidia.com/gpu.product: [NVIDIA-H200]
  node.kubernetes.io/instance-type: [gpu-h200-sxm, p5e.48xlarge, p5en.48xlarge]
  cloud.google.com/gke-accelerator: [nvidia-h200-141gb]
gpus: 8
cpus: 64
memory_gib: 800
infiniband:                         # as NVIDIA's network operator offers it
  resources: {rdma/rdma_shared_device_a: 1}
  env: {NCCL_IB_HCA: mlx5}
