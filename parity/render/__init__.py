"""Views of a report. Each takes its words from `summary`, and keeps text from files inert in its own format."""
