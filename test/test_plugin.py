"""The table of hooks, the start-up check, and what an import loads."""

import inspect
import os
import pkgutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from sglang_ext import platform, plugin

HOOKS = [
    (target, f"{package}.{hook}")
    for table, package in [
        (plugin.FEATURE_HOOKS, "sglang_ext.srt.hooks"),
        (plugin.PLATFORM_HOOKS, "sglang_ext.platform"),
    ]
    for target, hook in table.items()
]


def test_each_target_is_hooked_once():
    assert len({target for target, _ in HOOKS}) == len(HOOKS)


@pytest.mark.parametrize(("target", "hook"), HOOKS)
def test_a_hook_takes_its_targets_required_arguments(target, hook):
    parameters = inspect.signature(getattr(*plugin._locate(target))).parameters.values()
    required = [
        p
        for p in parameters
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    signature = inspect.signature(pkgutil.resolve_name(hook))
    positional = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in signature.parameters.values())
    if any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()):
        positional = len(required) + 1
    by_position = [p for p in required[: positional - 1] if p.kind is not p.KEYWORD_ONLY]
    by_name = {p.name: None for p in required[len(by_position) :]}
    assert signature.bind("original", *by_position, **by_name).arguments


def test_another_sglang_stops_the_start(monkeypatch):
    monkeypatch.setattr(plugin, "version", lambda _: "0.5.24")
    with pytest.raises(SystemExit, match=r"needs SGLang 0\.5\.23, and 0\.5\.24 is installed"):
        plugin.register()


def test_a_missing_target_stops_the_start():
    with pytest.raises(SystemExit, match=r"Scheduler\.gone is missing"):
        plugin.apply_hooks(
            {"srt.managers.scheduler.Scheduler.gone": "forward.run_batch"}, "sglang_ext.srt.hooks"
        )


def test_sglang_passes_our_refusal_on():
    code = "from sglang.srt.plugins import load_plugins; load_plugins()"
    env = os.environ | {"SGLANG_RUST_SERVER": "1"}
    run = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert run.returncode == 1 and "cannot run under SGLANG_RUST_SERVER" in run.stderr


def test_the_cpu_platform_stands_aside(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert platform.activate() is not None
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    assert platform.activate() is None
    monkeypatch.delenv("SGLANG_USE_CPU_ENGINE")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert platform.activate() is None


@pytest.mark.parametrize(
    ("module", "absent"),
    [("sglang_ext", "{'torch', 'sglang'}"), ("sglang_ext.srt.layers", "{'sglang'}")],
)
def test_an_import_stays_light(module, absent):
    code = f"import sys, {module}; print({absent} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_only_a_plain_head_is_fused():
    from sglang.srt.layers.logits_processor import LogitsProcessor

    from sglang_ext.srt.managers.heads import is_fusable

    class Overriding(LogitsProcessor):
        def _compute_lm_head(self, *args, **kwargs):
            return 2 * super()._compute_lm_head(*args, **kwargs)

    def processor(kind):
        made = kind.__new__(kind)
        vars(made).update(
            use_attn_tp_group=False, do_tensor_parallel_all_gather_dp_attn=False, logit_scale=None
        )
        return made

    weight = torch.zeros(2, 2)
    assert is_fusable(processor(LogitsProcessor), SimpleNamespace(weight=weight))
    assert not is_fusable(processor(Overriding), SimpleNamespace(weight=weight))
    for head in (
        SimpleNamespace(weight=weight, quant_method=SimpleNamespace(apply=print)),
        SimpleNamespace(weight=weight.to(torch.float8_e4m3fn)),
        SimpleNamespace(qweight=weight),
    ):
        assert not is_fusable(processor(LogitsProcessor), head)
