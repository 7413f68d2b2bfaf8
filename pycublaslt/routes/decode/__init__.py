"""The decode kernel's route."""
