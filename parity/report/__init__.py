"""The result of a check, and its views. Each view keeps text from files inert in its own format."""
