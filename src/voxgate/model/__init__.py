"""What Voxtral is: its families, sizes, tensors, gates and vocabulary."""
