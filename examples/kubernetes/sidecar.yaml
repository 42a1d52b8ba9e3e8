# For KubeRay 1.7 or later, with Raytide as the autoscaler. See docs/sidecar.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: demo
  annotations:
    raytide.io/max-price-per-hour: "2"
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    image: registry.example.com/raytide:latest  # built from the Dockerfile
    command: [raytide]
    args:
    - kuberay-autoscaler
    - --cluster-name=$(RAY_CLUSTER_NAME)
    - --cluster-namespace=$(RAY_CLUSTER_NAMESPACE)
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
    rayStartParams: {}
    template:
      metadata:
        annotations: {raytide.io/price-per-hour: "0.10"}
      spec:
        containers:
        - name: ray
          image: rayproject/ray:2.61.0
          resources: {limits: {cpu: 2, memory: 4Gi}}
