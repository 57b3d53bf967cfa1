"""Generation options, search strategies and generators. Importing the package needs no torch."""
