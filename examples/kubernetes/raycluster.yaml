apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: demo
  annotations:
    raytide.io/max-price-per-hour: "2"
spec:
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
        - name: ray
          image: rayproject/ray:2.61.0
          resources: {limits: {cpu: 1, memory: 4Gi}}
  workerGroupSpecs:
  - groupName: small
    maxReplicas: 10
    template:
      metadata:
        annotations: {raytide.io/price-per-hour: "0.10"}
      spec:
        containers:
        - name: ray
          image: rayproject/ray:2.61.0
          resources: {limits: {cpu: 2, memory: 4Gi}}
