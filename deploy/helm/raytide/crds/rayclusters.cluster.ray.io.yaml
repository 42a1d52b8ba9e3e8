# Made by `make chart` from src/raytide/operator/install.py. Edit that.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rayclusters.cluster.ray.io
spec:
  group: cluster.ray.io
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
            properties:
              autoscalerRetries:
                type: integer
    additionalPrinterColumns:
    - name: status
      type: string
      jsonPath: .status.phase
    - name: restarts
      type: integer
      jsonPath: .status.autoscalerRetries
    - name: workers
      type: integer
      jsonPath: .status.workers
    - name: price/h
      type: string
      jsonPath: .status.pricePerHour
    - name: message
      type: string
      jsonPath: .status.message
      priority: 1
    - name: age
      type: date
      jsonPath: .metadata.creationTimestamp
