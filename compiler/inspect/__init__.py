"""What a compiled function can tell about itself. None of it runs until it is asked for."""
