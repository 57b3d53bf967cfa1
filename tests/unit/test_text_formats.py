import sys
import tracemalloc

import pytest

from corpus_files import COMPRESSORS, FORMATTERS, write_corpus_file
from selfkd_plugin.errors import UserError
from selfkd_plugin.text.formats import read_corpus_pairs, read_corpus_text
from selfkd_plugin.text.reading import read_lines

PAIRS = [
    ("NA", "NA"),
    ("007", "1.50"),
    ("null", "None"),
    ('"Grüße, Welt', 'Hello; world"'),
    ('"Ja", sagte er.', '"Yes"'),
    ("a < b & c\\n", "<b>x</b> &amp; y"),
    ("ohne Ziel", ""),
    ("", "no source"),
    ("zwei\nZeilen", "two\r\nlines\tand\u2028more"),
]
NORMALIZED_PAIRS = [*PAIRS[:-1], ("zwei Zeilen", "two lines and more")]
TWO_PAIRS = [("Grüße, Welt", "Hello"), ("Nein", "No")]
TMX = "<tmx><body><tu><tuv xml:lang='de'><seg>{}</seg></tuv><tuv lang='en'><seg>x</seg></tuv></tu></body></tmx>"  # noqa: E501


@pytest.fixture
def read_pairs(tmp_path):
    def read(name, content, source="de", target="en", columns=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_corpus_pairs(tmp_path / name, source, target, columns))

    return read


@pytest.mark.parametrize("name", FORMATTERS)
def test_every_format_and_compression_gives_the_same_pairs(tmp_path, name):
    for compression in "", *COMPRESSORS:
        path = write_corpus_file(tmp_path, name, PAIRS, compression)
        assert list(read_corpus_pairs(path, "de", "en")) == NORMALIZED_PAIRS
    sides = read_corpus_text(path, "de"), read_corpus_text(path, "en", role="target")
    assert list(zip(*sides, strict=True)) == NORMALIZED_PAIRS


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compressed_text_is_read_and_its_truncation_is_rejected(tmp_path, compression):
    path, content = tmp_path / f"a.de{compression}", COMPRESSORS[compression](b"a\tb\n\nc\n")
    path.write_bytes(content)
    assert list(read_lines(path)) == list(read_corpus_text(path, "de")) == ["a b", "", "c"]
    for damaged in content[:-5], b"not compressed at all":
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="truncated or damaged"):
            list(read_lines(path))


@pytest.mark.parametrize(
    ("header", "source"),
    [
        ("EN\tDe", "de"),
        ("en-US\tde_AT", "de"),
        ("en\tde", "de-DE"),
        ("eng_Latn\tdeu_Latn", "de"),
        ("English (United States)\tGerman", "deu"),
        ("Englisch\tDeutsch", "de"),
        ("text_en\tde_sentence", "de"),
        ("Source (en)\tTarget (de)", "de"),
        ("Target text\tSource text", "de"),
        ("Translation\tde", "de"),
        ("en\tde\tde-CH\tde_comment\tsource", "de"),
        ("en\tpt-BR\tpt-PT", "pt_br"),
        ("en\tca\tfr-CA", "ca"),
    ],
)
def test_header_selects_columns(read_pairs, header, source):
    assert read_pairs("a.tsv", f"{header}\nyes\tja\n", source) == [("ja", "yes")]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.tsv", "7\tyes\tja", ("3", "2")),
        ("a.tsv", "id\tde\ten\n7\tyes\tja", ("3", "2")),
        ("a.csv", "Nr,Ziel,Quelle\n7,yes,ja", ("quelle", "Ziel")),
        ("a.csv", "de,en-US,en-GB\nja,yeah,yes", ("de", "en-gb")),
        ("a.jsonl", '{"a": {"de": "ja", "en": "x"}, "b": {"en": "yes"}}', ("a.de", "b.en")),
    ],
)
def test_columns_settle_an_ambiguous_file(read_pairs, name, content, columns):
    assert read_pairs(name, content, columns=columns) == [("ja", "yes")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeffde,en\r\n"Grüße, Welt",Hello\r\nNein,No'),
        ("a.csv", 'de,en\r"Grüße, Welt",Hello\rNein,No\r'),
        ("a.csv", "Grüße, Welt;Hello\nNein;No\n"),
        ("a.csv", "\ufeffsep=;\r\nGrüße, Welt;Hello\r\nNein;No\r\n"),
        ("a.csv", ";de;en;;\n;;;;\n;Grüße, Welt;Hello;;\n\n;Nein;No;;\n;;;;\n"),
        ("a.csv", "German;;\nExported;2024-01-31;\n;;\nde;en;\nGrüße, Welt;Hello;\nNein;No;\n"),
        ("a.csv", 'Glossary,\n,\n"Grüße, Welt",Hello\nNein,No\n'),
        ("a.CSV", 'de, en\n"Grüße, Welt", "Hello"\nde, en\nNein, No\n'),
        ("a.tsv", '"de"\t"en"\n"Grüße, Welt"\t"Hello"\n"Nein"\t"No"\n'),
        ("a.tsv", "de;en\nGrüße, Welt;Hello\nNein;No\n"),
        ("a.tsv", "Grüße,\rWelt\tHello\t\t\nNein\tNo\t\t\n"),
        ("a.txt", 'de\ten\r\n"Grüße,\nWelt"\tHello\r\nNein\tNo\r\n'.encode("utf-16")),
        ("a.jsonl", '\ufeff["Grüße, Welt", "Hello"]\r\n\r\n["Nein", "No"]'),
        ("a.xml", ("\n" + FORMATTERS["memory.tmx"](TWO_PAIRS)).encode("utf-16")),
        ("a.tmx", '\n<?xml version="1.0"?>' + FORMATTERS["memory.tmx"](TWO_PAIRS)),
    ],
)
def test_file_from_windows_or_a_spreadsheet_equals_the_clean_file(read_pairs, name, content):
    assert read_pairs(name, content) == TWO_PAIRS


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hallo"', '"Hello"'), ("a", "b")],
        [('"Hallo', 'Hello"'), ("a", "b")],
        [("a", '"b'), ("c", 'd"')],
        [('"a ""b"""', "c"), ('5" Diskette', "d")],
    ],
)
def test_quotes_in_tsv_are_text(read_pairs, pairs):
    assert read_pairs("a.tsv", "".join(f"{de}\t{en}\n" for de, en in pairs)) == pairs


def test_short_rows_keep_their_position_and_are_counted(read_pairs, caplog):
    assert read_pairs("a.tsv", "a\tb\nc\nd\te\n") == [("a", "b"), ("c", ""), ("d", "e")]
    assert "1 rows have fewer than 2 fields, the first on line 2" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "\na\tb\n\t\nc\td\n"),
        ("a.csv", "\nTitle\n\nde,en\n,\na,b\n\nc,d\n"),
        ("a.jsonl", '\n{"de": "a", "en": "b"}\n\n{"de": "c", "en": "d"}\n'),
        ("a.jsonl", '\n["a", "b"]\n\n["c", "d"]\n'),
    ],
)
def test_empty_rows_are_kept_only_on_request(read_pairs, tmp_path, name, content):
    assert read_pairs(name, content) == [("a", "b"), ("c", "d")]
    pairs = read_corpus_pairs(tmp_path / name, "de", "en", keep_empty_rows=True)
    assert list(pairs) == [("", ""), ("a", "b"), ("", ""), ("c", "d")]


def test_json_numbers_keep_their_spelling_and_absent_values_are_empty(read_pairs):
    content = '{"de": "a"}\n{"de": 1.50, "en": 1e3}\n{"de": null, "en": NaN}'
    assert read_pairs("a.jsonl", content) == [("a", ""), ("1.50", "1e3"), ("", "")]


def test_monolingual_text_column_wins_over_its_provenance(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"source": "wiki", "text": "Hallo"}')
    assert list(read_corpus_text(tmp_path / "a.jsonl", "de")) == ["Hallo"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "7\tja\tyes", "3 columns and no header.*--columns SRC TGT"),
        ("a.tsv", "de\ten-US\ten-GB\na\tb\tc", "2 columns for 'en'.*--columns SRC TGT"),
        ("a.tsv", "de\tfr\na\tb", r"no column for 'en' \(found 'de', 'fr'\)"),
        ("a.tsv", "es\tfr\na\tb", "no column for 'de'"),
        ("a.tsv", "a\tb\nc\td\te\nf\tg", "line 2: 3 fields, expected 2"),
        ("a.tsv", "a b\nc d", "only 1 column"),
        ("a.csv", 'de,en\n"a,b\nc,d\n', "line 2: invalid quoting"),
        ("a.csv", "de,en\nGrüße,x".encode("cp1252"), r"line 2: not UTF-8 \(byte 0xfc\)"),
        ("a.csv", "de,en\n", "contains no text"),
        ("a.jsonl", '{"de": "a", "en": "b"}\n{"de": ', "line 2: invalid JSON"),
        ("a.jsonl", '{"de": "a", "en": ["b"]}', "record 1: en must be text, got list"),
        ("a.jsonl", '{"de": "a", "en": "\\ud83d"}', "unit 1: unpaired surrogate"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.parquet", "de,en\na,b\n", "invalid Parquet"),
        ("a.tmx", TMX.format("a & b"), "invalid XML.*line 1"),
        ("a.tmx", TMX.replace("'en'", "'fr'"), r"no text for 'en' \(found 'de', 'fr'\)"),
        ("a-src.de.sgm", '<doc docid="a"><seg id="1">a</seg></doc>', "holds one language"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_is_rejected_with_its_cause(read_pairs, name, content, message):
    with pytest.raises(UserError, match=message) as error:
        read_pairs(name, content)
    assert name in str(error.value) and "\n" not in str(error.value)


def test_parquet_without_pyarrow_names_the_extra(read_pairs, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UserError, match=r"selfkd_plugin\[parquet\]"):
        read_pairs("a.parquet", "")


@pytest.mark.parametrize(
    ("segment", "expected"),
    [
        ("der <bpt>&lt;b></bpt>gro<ept>&lt;/b></ept>ße <hi>Hund</hi>", "der große Hund"),
        ("eins.<ph>&lt;br/></ph>Zwei<ph>{1}<sub>Fußnote</sub></ph>!", "eins. Zwei!"),
        ("<g id='1'>a<!-- b --><![CDATA[<c>]]></g><x id='2'/>", "a<c>"),
        ("<pc>a</pc><sc/>b<ec/><ph equiv=' '/>(c)", "ab (c)"),
        ("今日<ph/>は", "今日は"),
    ],
)
def test_inline_codes_are_removed(read_pairs, segment, expected):
    assert read_pairs("a.tmx", TMX.format(segment)) == [(expected, "x")]


def test_external_entities_and_dtds_are_not_loaded(read_pairs, tmp_path):
    (tmp_path / "entity.txt").write_text("external")
    (tmp_path / "tmx.dtd").write_text('<!ENTITY name "external">')
    body = TMX.format("&name;")
    assert read_pairs("a.tmx", f'<!DOCTYPE tmx [<!ENTITY name "a">]>{body}') == [("a", "x")]
    for declaration in (
        f'[<!ENTITY name SYSTEM "{(tmp_path / "entity.txt").as_uri()}">]',
        f'SYSTEM "{(tmp_path / "tmx.dtd").as_uri()}"',
    ):
        with pytest.raises(UserError, match=r"invalid XML.*'name'"):
            read_pairs("a.tmx", f"<!DOCTYPE tmx {declaration}>{body}")


def test_tmx_units_with_several_regions_require_an_exact_code(read_pairs):
    content = TMX.format("a").replace("'en'>", "'en-US'><seg>us</seg></tuv><tuv lang='en-GB'>")
    assert read_pairs("a.tmx", content, target="en-us") == [("a", "us")]
    assert read_pairs("a.tmx", content, columns=("de", "en-GB")) == [("a", "x")]
    with pytest.raises(UserError, match=r"2 languages for 'en'.*--columns"):
        read_pairs("a.tmx", content)


def test_xliff_pairs_marked_sentences_and_ignores_suggestions_and_copies(read_pairs):
    content = """<xliff><file source-language="de"><body><group>
    <trans-unit><source>A. B.</source>
      <seg-source><mrk mtype="seg" mid="1">A.</mrk> <mrk mtype="seg" mid="2">B.</mrk></seg-source>
      <target><mrk mtype="seg" mid="2">b.</mrk> <mrk mtype="seg" mid="1">a.</mrk></target>
    </trans-unit>
    <trans-unit><source>C</source><alt-trans><target>fuzzy</target></alt-trans></trans-unit>
    <trans-unit><source>D</source><target state="new">D</target></trans-unit>
    <trans-unit><source>E</source><target state="final">E</target></trans-unit></group>
    <group translate="no"><trans-unit><source>F</source><target>F</target></trans-unit></group>
    </body></file></xliff>"""
    expected = [("A.", "a."), ("B.", "b."), ("C", ""), ("D", ""), ("E", "E"), ("F", "")]
    assert read_pairs("a.xlf", content) == expected


def test_sgml_file_is_paired_with_its_counterpart_by_segment_id(read_pairs, tmp_path):
    template = '<{0}><doc docid="a">{1}</doc></{0}>'
    source = template.format(
        "srcset", '<seg id="1">A & B</seg><seg id="2">C</seg><seg id="3">D</seg>'
    )
    reference = template.format("refset", '<seg id="3">d</seg><seg id="1">a & b</seg>')
    (tmp_path / "test-ref.en.sgm").write_text(reference)
    (tmp_path / "other-ref.en.sgm").write_text("")
    assert read_pairs("test-src.de.sgm", source) == [("A & B", "a & b"), ("C", ""), ("D", "d")]


@pytest.mark.parametrize("name", ["plain.tsv", "comma.csv", "nested.json", "memory.tmx"])
def test_reading_does_not_hold_the_corpus_in_memory(tmp_path, name):
    path = write_corpus_file(tmp_path, name, [("Wort " * 100, "word " * 100)] * 3000)
    next(read_corpus_pairs(path, "de", "en"))  # loads the lazily imported libraries
    tracemalloc.start()
    pair_count = sum(1 for _ in read_corpus_pairs(path, "de", "en"))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert pair_count == 3000 and peak_bytes < path.stat().st_size / 3
