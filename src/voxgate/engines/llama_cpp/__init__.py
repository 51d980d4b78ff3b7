"""llama.cpp as the port: the user's own build, run through its C interface in a child process."""
