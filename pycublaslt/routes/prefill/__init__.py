"""The prefill kernel's route."""
