"""Several systems and seeds, from raw text to a report."""
