"""What each layer does, apart from its parameters. Equal layers share one operation, and so their calls."""
