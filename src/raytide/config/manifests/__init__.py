"""Kubernetes manifests, translated into the one cluster model. Nothing here needs a cluster."""
