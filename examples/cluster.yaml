# Workers are Ray nodes on this machine. Their resources and prices are only declared,
# so this runs on any laptop and costs nothing.
cluster_name: demo
provider: {type: process}
max_workers: 6
idle_timeout_minutes: 0.1
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    price_per_hour: 0.05
  small:
    resources: {CPU: 2}
    price_per_hour: 0.10
    max_workers: 4
  large:
    resources: {CPU: 8}
    price_per_hour: 0.32
    max_workers: 2
  gpu:
    resources: {CPU: 4, GPU: 1}
    price_per_hour: 1.20
    max_workers: 1
