"""Block diffusion with per-request sampling: `--dllm-algorithm Remasking`."""
