"""`voxgate compare`: what the types of a file cost in transcripts and in KL divergence, over many clips."""
