"""Writers that store German-English pairs in each corpus format."""

import bz2
import csv
import gzip
import io
import json
import lzma
from xml.sax.saxutils import escape

COMPRESSORS = {".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress}


def format_rows(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows(rows)
    return buffer.getvalue()


def format_elements(template, pairs):
    return "\n".join(
        template.format(index=index, de=escape(de), en=escape(en))
        for index, (de, en) in enumerate(pairs)
    )


def format_segments(pairs):
    return [format_elements(f'<seg id="{{index}}">{{{x}}}</seg>', pairs) for x in ("de", "en")]


def format_tmx(pairs):
    variants = '<tuv xml:lang="EN-us"><seg>{en}</seg></tuv><tuv xml:lang="de"><seg>{de}</seg></tuv>'
    units = format_elements(f"<tu>{variants}</tu>", pairs)
    return f'<tmx version="1.4"><header srclang="de"/><body>{units}</body></tmx>'


def format_xliff_1(pairs):
    unit = '<trans-unit id="{index}"><source>{de}</source><target>{en}</target></trans-unit>'
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2">'
        '<file source-language="de-DE" target-language="en-GB">'
        f"<body>{format_elements(unit, pairs)}</body></file></xliff>"
    )


def format_xliff_2(pairs):
    unit = '<unit id="{index}"><segment><source>{en}</source><target>{de}</target></segment></unit>'
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de">'
        f'<file id="a">{format_elements(unit, pairs)}</file></xliff>'
    )


def format_wmt_xml(pairs):
    source, target = format_segments(pairs)
    versions = f'<src lang="de"><p>{source}</p></src><ref lang="en"><p>{target}</p></ref>'
    return f'<dataset><doc id="a">{versions}</doc></dataset>'


def format_sgml(pairs):
    source, target = format_segments(pairs)
    return (
        f'<srcset srclang="any"><doc docid="a">{source}</doc></srcset>\n'
        f'<refset trglang="en"><doc docid="a">{target}</doc></refset>'
    )


def format_parquet(records):
    import pyarrow.parquet

    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer)
    return buffer.getvalue()


def make_records(pairs):
    return [{"id": index, "en": en, "de": de} for index, (de, en) in enumerate(pairs)]


def make_nested_records(pairs):
    return [{"source": "web", "translation": {"en": en, "de": de}} for de, en in pairs]


FORMATTERS = {
    "plain.tsv": lambda pairs: "".join(
        "\t".join(" ".join(text.split()) for text in pair) + "\n" for pair in pairs
    ),
    "quoted.tsv": lambda pairs: format_rows([("src", "trg"), *pairs], delimiter="\t"),
    "comma.csv": format_rows,
    "semicolon.csv": lambda pairs: format_rows([("DE", "EN"), *pairs], delimiter=";"),
    "flat.jsonl": lambda pairs: "\n".join(map(json.dumps, make_records(pairs))),
    "nested.json": lambda pairs: "\n".join(map(json.dumps, make_nested_records(pairs))),
    "rows.jsonl": lambda pairs: "\n".join(map(json.dumps, pairs)),
    "array.json": lambda pairs: json.dumps(make_records(pairs), indent=2),
    "flat.parquet": lambda pairs: format_parquet(make_records(pairs)),
    "nested.parquet": lambda pairs: format_parquet(make_nested_records(pairs)),
    "memory.tmx": format_tmx,
    "memory.xml": format_tmx,
    "version1.xlf": format_xliff_1,
    "version2.xliff": format_xliff_2,
    "wmt.xml": format_wmt_xml,
    "wmt.sgm": format_sgml,
}


def write_corpus_file(directory, name, pairs, compression=""):
    """Write `pairs` in the format FORMATTERS[name], and return the path."""
    content = FORMATTERS[name](pairs)
    content = content.encode() if isinstance(content, str) else content
    path = directory / f"{name}{compression}"
    path.write_bytes(COMPRESSORS[compression](content) if compression else content)
    return path
