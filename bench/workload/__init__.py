"""The simulated clients and services of workloads.py, and the workloads that combine them."""
