"""Workers that KubeRay's operator creates and deletes, as the RayCluster tells it to."""
