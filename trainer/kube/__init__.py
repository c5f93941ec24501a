"""Kubernetes: render manifests, and talk to a cluster."""
