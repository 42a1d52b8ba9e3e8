# Made by `make chart` from src/raytide/operator/install.py. Edit that.
# Required: an image that was built from the Dockerfile.
image: ""
imagePullSecrets: []
# Manage only the release's namespace, and ask for no cluster-wide rights.
namespaced: false
# One leads, and the others stand by.
replicas: 2
resources:
  requests:
    cpu: 250m
    memory: 256Mi
  limits:
    memory: 1Gi
