# Made by `make chart` from src/raytide/operator/install.py. Edit that.
apiVersion: v2
name: raytide
description: A price-aware operator for Ray clusters and jobs
version: 0.1.0
