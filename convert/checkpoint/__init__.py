"""Read a checkpoint in any layout, under the catalog's names."""
