"""The clients of a Ray head: its GCS over gRPC, and its Jobs API."""
