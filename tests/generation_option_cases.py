"""The expected outcome of each of fairseq's generation options."""

SAMPLING = "--sampling --beam 2 --nbest 2"

# option -> (the flag, the flags that it is compared with)
EFFECTS = {
    "beam": ("--beam 2", ""),
    "nbest": ("--nbest 3", ""),
    "max_len_a": ("--max-len-a 1", "--max-len-b 1"),
    "max_len_b": ("--max-len-b 1", ""),
    "min_len": ("--min-len 10", ""),
    "match_source_len": ("--match-source-len", None),
    "unnormalized": ("--unnormalized", ""),
    "lenpen": ("--lenpen 2", ""),
    "unkpen": ("--unkpen -20", ""),
    "replace_unk": ("--replace-unk", "--unkpen -20"),
    "score_reference": ("--score-reference", ""),
    "prefix_size": ("--prefix-size 2", ""),
    "no_repeat_ngram_size": ("--no-repeat-ngram-size 2", "--unkpen -20"),
    "sampling": ("--sampling", "--beam 2 --nbest 2"),
    "sampling_topk": ("--sampling-topk 2", SAMPLING),
    "sampling_topp": ("--sampling-topp 0.3", SAMPLING),
    "constraints": ("--constraints", ""),
    "temperature": ("--temperature 0.5", ""),
    "diverse_beam_groups": ("--diverse-beam-groups 2", "--beam 4 --nbest 4"),
    "diverse_beam_strength": ("--diverse-beam-strength 9", "--diverse-beam-groups 5 --nbest 5"),
    "diversity_rate": ("--diversity-rate 2", "--nbest 5"),
    "print_alignment": ("--print-alignment", ""),
    "lm_path": ("--lm-path {data}/lm.pt --lm-weight 0.5", ""),
    "lm_weight": ("--lm-weight 2", "--lm-path {data}/lm.pt --lm-weight 0.5"),
    "retain_dropout": ("--retain-dropout", ""),
    "retain_dropout_modules": ("--retain-dropout-modules TransformerEncoder", "--retain-dropout"),
}
# option -> (the flag, the parsed argument that fairseq's command then acts on)
COMMAND_EFFECTS = {
    "sacrebleu": ("--sacrebleu", {"scoring": "sacrebleu"}),
    "no_seed_provided": ("--no-seed-provided", {"no_seed_provided": True}),
}
NAT_EFFECTS = {"max_len_a", "max_len_b", "min_len", "unnormalized", "lenpen", "unkpen"}
NAT_EFFECTS |= {"temperature", "retain_dropout", "retain_dropout_modules"}
# Upstream ignores the first two and crashes on the third. Dropout masks are drawn differently.
NOT_COMPARABLE = {"max_len_a", "no_repeat_ngram_size", "replace_unk"}
NOT_COMPARABLE |= {"retain_dropout", "retain_dropout_modules"}
REJECTED = {
    "beam_mt": "2",
    "max_len_a_mt": "1",
    "max_len_b_mt": "9",
    "lenpen_mt": "2",
    "no_early_stop": "",
    "no_beamable_mm": "",
    "print_step": "",
    "iter_decode_eos_penalty": "1",
    "iter_decode_max_iter": "9",
    "iter_decode_force_max_iter": "",
    "iter_decode_with_beam": "3",
    "iter_decode_with_external_reranker": "",
    "retain_iter_history": "",
    "decoding_format": "vote",
    "eos_token": "w1",
}
