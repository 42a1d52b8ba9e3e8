# The same cluster with spot offerings, a shorter idle timeout and a few CPUs kept warm.
cluster_name: spot
provider: {type: process}
max_workers: 40
idle_timeout_minutes: 3
head_node_type: head
available_node_types:
  head: {resources: {CPU: 0}, price_per_hour: 0.10}
  cpu: &cpu {resources: {CPU: 16, memory: 64GiB}, price_per_hour: 0.80}
  gpu: &gpu {resources: {CPU: 8, GPU: 1, memory: 32GiB}, price_per_hour: 1.20}
  cpu-spot: {<<: *cpu, price_per_hour: 0.28}
  gpu-spot: {<<: *gpu, price_per_hour: 0.42}
policy:
  spare: {CPU: 16}
  max_price_per_hour: 25
