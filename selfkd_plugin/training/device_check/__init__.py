"""Checks of training and decoding on a device against the fp32 CPU path."""
