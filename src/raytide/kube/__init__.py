"""The Kubernetes API, as plain JSON: typed clients drop the pod fields that they do not know."""
