"""The papers' analyses, each of which yields tables and a figure."""
