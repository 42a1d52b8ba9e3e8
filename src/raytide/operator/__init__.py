"""Kubernetes as a setting for the controller and the job state machine."""
