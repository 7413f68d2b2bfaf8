"""The cuBLASLt route."""
