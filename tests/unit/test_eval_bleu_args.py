"""Validation of --eval-bleu-args."""

from argparse import Namespace

import pytest

from factories import make_task
from selfkd_plugin.errors import UserError


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{beam: 4}", "must be a JSON object"),
        ("[4]", "must be a JSON object"),
        ('{"beam_size": 4}', "unknown key 'beam_size'"),
        ('{"beam": "4"}', "--beam must be an integer"),
        ('{"beam": null}', "beam must have the type of its default"),
        ('{"sampling": "false"}', "sampling must have the type of its default"),
        ('{"lenpen": 400}', "from -10 to 10"),
        ('{"min_len": 10, "max_len_b": 4}', "--min-len must be from 0"),
        ('{"score_reference": true}', "does not support --score-reference"),
        ('{"prefix_size": 2}', "does not support --prefix-size"),
        ('{"iter_decode_max_iter": 9}', "does not support --iter-decode-max-iter"),
    ],
)
def test_invalid_eval_bleu_args_are_rejected_when_the_model_is_built(text, message):
    task = make_task(eval_bleu=True, eval_bleu_args=text)
    with pytest.raises(UserError) as error:
        task.build_model(Namespace(arch="selfkd_transformer"))
    assert message in str(error.value) and "\n" not in str(error.value)


def test_eval_bleu_args_configure_the_beam_search():
    text = '{"beam": 3, "max_len_a": 1.2, "max_len_b": 10, "lenpen": 0.6}'
    task = make_task(eval_bleu=True, eval_bleu_args=text)
    task.build_model(Namespace(arch="selfkd_transformer_tiny"))
    search = task.sequence_generator.search
    assert (search.beam_size, search.length_penalty) == (3, 0.6)
