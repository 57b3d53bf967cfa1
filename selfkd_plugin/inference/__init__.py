"""`Translator` and the inference engines that it runs."""
