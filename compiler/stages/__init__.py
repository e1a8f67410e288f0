"""The text of the program after each pass: printing it, dumping it and reading it back."""
