"""What runs inside SGLang: the hooks, the adapters, the mathematics and `compat`."""
