"""`POST /v1/logprobs`. `service` calls the four steps: `read`, `plan`, `send` and `write`."""
