apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: answer
spec:
  entrypoint: |
    python -c 'import ray; print(ray.get(ray.remote(lambda: 6 * 7).remote()))'
  backoffLimit: 1
  activeDeadlineSeconds: 1800
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      template:
        spec:
          containers:
          - name: ray
            image: rayproject/ray:2.61.0
            resources: {limits: {cpu: 1, memory: 4Gi}}
