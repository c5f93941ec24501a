"""Run recipes on Kubernetes and Slurm."""
