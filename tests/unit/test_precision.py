"""The CPUs on which `--precision auto` selects bf16."""

from argparse import Namespace

import pytest
import torch

from selfkd_plugin.ops import cpu_features
from selfkd_plugin.training import precision


@pytest.mark.parametrize(
    ("vendor", "cpu_flags", "is_amx_permitted", "expected"),
    [
        ("GenuineIntel", "avx512_bf16 avx512_fp16", False, False),
        ("GenuineIntel", "avx512_bf16 avx512_fp16 amx_tile", False, False),
        ("GenuineIntel", "avx512_bf16 avx512_fp16 amx_tile", True, True),
        ("GenuineIntel", "avx512_bf16", False, True),
        ("AuthenticAMD", "avx512_bf16", False, True),
        ("AuthenticAMD", "avx512_bf16 avx512_fp16", False, True),
        ("AuthenticAMD", "avx2", False, False),
    ],
)
def test_auto_selects_bf16_only_where_it_is_faster(
    vendor, cpu_flags, is_amx_permitted, expected, tmp_path, monkeypatch
):
    cpu_info_path = tmp_path / "cpuinfo"
    cpu_info_path.write_text(f"vendor_id\t: {vendor}\nflags\t\t: fpu {cpu_flags}\n")
    monkeypatch.setattr(cpu_features, "CPU_INFO_PATH", cpu_info_path)
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: "avx512_bf16" in cpu_flags)
    monkeypatch.setattr(precision, "has_fast_bf16", precision.has_fast_bf16.__wrapped__)  # no cache
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: "amx_tile" in cpu_flags)
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: is_amx_permitted)
    cfg = Namespace(precision="auto", fp16=False, amp=False)
    assert precision.uses_bf16(cfg, torch.device("cpu")) is expected
