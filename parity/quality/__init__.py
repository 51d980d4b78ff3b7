"""The import paths under which the docs first showed `compare`."""
