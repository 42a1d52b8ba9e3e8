# Made by `make chart` from src/raytide/operator/install.py. Edit that.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rayjobs.ray.io
spec:
  group: ray.io
  scope: Namespaced
  names:
    kind: RayJob
    plural: rayjobs
    singular: rayjob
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
    - name: job status
      type: string
      jsonPath: .status.jobStatus
    - name: deployment status
      type: string
      jsonPath: .status.jobDeploymentStatus
    - name: cluster
      type: string
      jsonPath: .status.rayClusterName
    - name: failed
      type: integer
      jsonPath: .status.failed
    - name: message
      type: string
      jsonPath: .status.message
      priority: 1
    - name: age
      type: date
      jsonPath: .metadata.creationTimestamp
