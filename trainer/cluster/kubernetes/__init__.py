"""Render a recipe as a Kubeflow job, and manage such jobs on a cluster."""
