"""Datasets, collation and augmentation."""
