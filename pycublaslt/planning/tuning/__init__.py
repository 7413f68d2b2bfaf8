"""Times candidates, and checks the winner."""
