cluster_name: pods
provider: {type: kubernetes}
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config: &pod
      spec:
        containers:
        - name: ray
          image: rayproject/ray:2.61.0
          resources: {limits: {cpu: 2, memory: 4Gi}}
  small: {node_config: *pod, price_per_hour: 0.10, max_workers: 10}
