"""`selfkd translate --tag`, and the default tag of `--split`."""

import shlex

from selfkd_plugin import Translator
from selfkd_plugin.cli.main import main
from selfkd_plugin.inference.fairseq_engine import FairseqEngine
from selfkd_plugin.inference.subword_engine import SearchResult
from selfkd_plugin.text.synthetic import write_corpus


def test_tag_starts_each_source(cli_runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path, train=24, valid=3, test=3)
    corpora = "--train train --tag legal --valid valid --tag legal --test test"
    assert main(shlex.split(f"prepare -s src -t tgt {corpora} --vocab-size 400 --out data")) == 0
    cli_runner.train(tmp_path, "--max-update 2 --selfkd-warmup-updates 0", data=tmp_path / "data")
    tagged, untagged = (Translator("data", "checkpoint_last.pt", tag=x) for x in ("legal", None))
    assert tagged.engine.max_source_length == untagged.engine.max_source_length - 1
    assert tagged.rescore(["Lo kano."], ["A dog."]) != untagged.rescore(["Lo kano."], ["A dog."])

    symbol, is_tagged = tagged.engine.data_dir.get_tag_symbol("legal"), []

    def record_tags(engine, sources):
        is_tagged.extend(source[0] == symbol for source in sources)
        return [[SearchResult([], None)] for _ in sources]

    monkeypatch.setattr(FairseqEngine, "search_pieces", record_tags)
    command = "translate data --path checkpoint_last.pt --output out --split"
    assert main(shlex.split(f"{command} valid test")) == 0
    assert main(shlex.split(f"{command} test --tag legal")) == 0
    assert is_tagged == [True] * 3 + [False] * 3 + [True] * 3
