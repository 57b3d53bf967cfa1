"""`selfkd finetune`: adapting a trained model to new text."""
