# Made by `make chart` from src/raytide/operator/install.py. Edit that.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rayclusters.ray.io
spec:
  group: ray.io
  scope: Namespaced
  names:
    kind: RayCluster
    plural: rayclusters
    singular: raycluster
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        type: object
        required:
        - spec
        properties:
          spec:
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
    additionalPrinterColumns:
    - name: status
      type: string
      jsonPath: .status.state
    - name: desired workers
      type: integer
      jsonPath: .status.desiredWorkerReplicas
    - name: ready workers
      type: integer
      jsonPath: .status.readyWorkerReplicas
    - name: cpus
      type: string
      jsonPath: .status.desiredCPU
    - name: gpus
      type: string
      jsonPath: .status.desiredGPU
    - name: price/h
      type: string
      jsonPath: .status.pricePerHour
    - name: head
      type: string
      jsonPath: .status.head.podName
      priority: 1
    - name: reason
      type: string
      jsonPath: .status.reason
      priority: 1
    - name: age
      type: date
      jsonPath: .metadata.creationTimestamp
