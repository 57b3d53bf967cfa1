"""`selfkd bert-teacher`: the data directory and the teacher's logits for --bert-kd."""
