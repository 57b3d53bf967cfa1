"""The training methods that replace the translation loss and need no teacher in the process."""
