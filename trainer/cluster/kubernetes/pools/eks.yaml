# EKS: p5e or p5en, with driver 580 or newer. The two classes are yours to create, for EBS and for EFS.
node_labels:
  node.kubernetes.io/instance-type: [p5e.48xlarge, p5en.48xlarge]
gpus: 8
cpus: 160
memory_gib: 1600
storage_class: gp3
shared_storage_class: efs-sc
