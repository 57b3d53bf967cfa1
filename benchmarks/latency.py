"""Decoding speed at base size: non-autoregressive and autoregressive models in one process.

It prints JSON: for each case, each system's seconds in each round.
"""

import json
import sys

import torch

from random_decoders import DecodeFn, DecoderFactory, measure_latency

VOCAB_SIZE = 32000


def build_decoders(device: torch.device) -> dict[str, DecodeFn]:
    factory = DecoderFactory(device, VOCAB_SIZE)
    fairseq_model, teacher, student = map(
        factory.build_model, ("transformer", "selfkd_transformer", "hint_nat")
    )
    shallow = factory.build_model("selfkd_transformer", encoder_layers=12, decoder_layers=1)
    ctc_models = [factory.build_model("ctc_nat", decoder_layers=depth) for depth in (6, 3)]
    dag_model = factory.build_model("dag_nat", nat_upsample_factor=4)
    return {
        "MHPLSTM, beam 4": factory.make_beam_decoder(factory.build_model("selfkd_mhplstm"), 4),
        "fairseq": factory.make_beam_decoder(
            fairseq_model.half() if device.type == "cuda" else fairseq_model,
            4,
            use_plugin_search=False,
        ),
        "plugin, beam 4": factory.make_beam_decoder(teacher, 4),
        "plugin, beam 4, shortlist": factory.make_beam_decoder(
            teacher, 4, shortlist=factory.build_shortlist()
        ),
        "plugin, greedy": factory.make_beam_decoder(teacher, 1),
        "12 + 1 layers, greedy": factory.make_beam_decoder(shallow, 1),
        "NAT": factory.make_nat_decoder(student),
        "NAT, 9 rescored": factory.make_nat_decoder(student, teacher),
        "CTC": factory.make_nat_decoder(ctc_models[0]),
        "CTC, 3 decoder layers": factory.make_nat_decoder(ctc_models[1]),
        "DAG, factor 4": factory.make_nat_decoder(dag_model),
    }


def main(device: torch.device, rounds: int, lengths: list[list[int]], case_filter: str) -> None:
    """`lengths` has (source, target) pairs, in order of length."""
    decoders, results = build_decoders(device), {}
    large_batch_size = 64 if device.type == "cpu" else 512
    mhplstm_comparison = ["plugin, beam 4", "MHPLSTM, beam 4"]
    transformer_systems = [name for name in decoders if name != mhplstm_comparison[1]]
    cases = {
        "batch 1": (1, lengths, transformer_systems),
        f"batch {large_batch_size}": (
            large_batch_size,
            [lengths[len(lengths) // 2]],
            transformer_systems,
        ),
        **{
            f"{n} tokens, batch {large_batch_size // 4}": (
                large_batch_size // 4,
                [[25, n]],
                mhplstm_comparison,
            )
            for n in (50, 150)
        },
    }
    for case, (batch_size, shapes, names) in cases.items():
        if case_filter not in case or (case_filter in cases and case != case_filter):
            continue
        selected = {name: decoders[name] for name in names}
        results[case] = measure_latency(selected, shapes, batch_size, VOCAB_SIZE, device, rounds)
    print(json.dumps(results))


if __name__ == "__main__":
    main(torch.device(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3]), sys.argv[4])
