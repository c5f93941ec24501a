# GKE: a3-ultragpu-8g, with driver 580 or newer.
node_labels:
  cloud.google.com/gke-accelerator: [nvidia-h200-141gb]
gpus: 8
cpus: 192
memory_gib: 2000
storage_gib: 1024                   # the least that Filestore gives
storage_class: standard-rwx         # Filestore, since these machines cannot attach the default class's disks
shared_storage_class: standard-rwx
env: {LD_LIBRARY_PATH: /usr/local/nvidia/lib64}   # where GKE mounts the driver
