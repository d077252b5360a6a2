"""`POST /v1/logprobs`. `service` takes a call through four steps: read, plan, send and write."""
