"""Self-distillation for Transformers models in a `Trainer` run. No fairseq."""
