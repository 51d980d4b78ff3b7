"""The gates that hold ids or text: the prompt, the tokens and the text."""
