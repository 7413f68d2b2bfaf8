"""The backend of the `mma.sync` prefill kernel."""
