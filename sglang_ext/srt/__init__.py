"""What runs inside SGLang: the mathematics, its adapters and the hooks."""
