"""The table of hooks, and the start-up check."""

import ast
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import hooked_sources
import pytest
import torch
from support.harness import ROOT

from sglang_ext import platform, plugin
from sglang_ext.srt import compat
from sglang_ext.srt.compat import api, targets

pytestmark = pytest.mark.each_release


def test_every_hooked_function_is_the_listed_releases():
    assert hooked_sources.differences(compat.installed()) == []


def test_a_changed_function_is_named(monkeypatch):
    def pause_generation(self, recv_req):
        pass

    monkeypatch.setattr(api.Scheduler, "pause_generation", pause_generation)
    monkeypatch.setattr(api.Scheduler, "run_batch", lambda self: None)
    assert hooked_sources.differences(compat.installed()) == [
        f"sglang.{targets.SCHEDULER}.pause_generation: its source differs",
        f"sglang.{targets.SCHEDULER}.run_batch: its signature differs",
    ]


def test_every_release_has_a_module_with_the_same_functions():
    def functions(release):
        path = ROOT / f"sglang_ext/srt/compat/v{release.replace('.', '_')}.py"
        nodes = [node for node in ast.parse(path.read_text()).body if hasattr(node, "args")]
        return [(node.name, ast.unparse(node.args)) for node in nodes]

    first, *others = map(functions, compat.RELEASES)
    assert first and all(other == first for other in others)


def test_only_compat_asks_for_the_release():
    words = "installed()", "__version__", 'version("sglang")', '"0.5.23"', '"1.0.1"'
    asking = {
        path.parent.name
        for path in ROOT.glob("sglang_ext/**/*.py")
        if any(word in path.read_text() for word in words)
    }
    assert asking == {"compat"}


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


def test_a_card_that_torch_cannot_use_is_warned_of_once(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(platform, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(os, "environ", {})
    caplog.set_level("WARNING")
    for name, vendor, kind in ("display", "0x1234", "0x030000"), ("gpu", "0x10de", "0x030200"):
        assert not caplog.records
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text(f"{vendor}\n")
        (tmp_path / name / "class").write_text(f"{kind}\n")
        assert platform.activate() and platform.activate()
    assert caplog.text.count("an NVIDIA GPU that PyTorch cannot use") == 1


def test_a_ray_actor_loads_plugins_as_it_unpickles_its_ports(monkeypatch):
    from sglang.srt import plugins

    from sglang_ext.srt.hooks.launch import make_ports

    assert vars(make_ports(SimpleNamespace)) == {}
    monkeypatch.setitem(sys.modules, "sglang.srt.ray.engine", SimpleNamespace())
    sent, loads = pickle.dumps(make_ports(SimpleNamespace)), []
    monkeypatch.setattr(plugins, "load_plugins", lambda: loads.append(True))
    pickle.loads(sent)
    assert loads == [True] and b"sglang_ext" not in sent  # a node may lack the plugin


def test_a_prompt_whose_ids_come_later_is_not_empty():
    """Under `--language-only`, the scheduler gets a prompt with images from the encoder."""
    from sglang_ext.srt.managers.tokenizer.request.validation import _check_prompt

    absent = "input_ids input_embeds mm_inputs positional_embed_overrides session_params"
    request = SimpleNamespace(**dict.fromkeys(absent.split()), need_wait_for_mm_inputs=True)
    _check_prompt(request, 10)
    request.need_wait_for_mm_inputs = False
    with pytest.raises(ValueError, match="empty"):
        _check_prompt(request, 10)


def test_only_a_plain_head_is_fused():
    from sglang.srt.layers.logits_processor import LogitsProcessor

    from sglang_ext.srt.managers.scheduler.logprobs.lm_head import is_fusable

    class Overriding(LogitsProcessor):
        def _compute_lm_head(self, *args, **kwargs):
            return 2 * super()._compute_lm_head(*args, **kwargs)

    def processor(kind):
        made = kind.__new__(kind)
        vars(made).update(
            _lm_head_vp_group=None,
            use_attn_tp_group=False,
            do_tensor_parallel_all_gather_dp_attn=False,
            logit_scale=None,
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


@pytest.mark.parametrize(
    ("module", "hooks"),
    [
        ("entrypoints.openai.serving_responses", {"handle_responses", "response_logprobs"}),
        ("speculative.ngram_worker", {"share_ngrams"}),
    ],
)
def test_a_part_that_sglang_cannot_import_is_not_hooked(monkeypatch, module, hooks):
    plugin.prepare_platform()
    assert plugin.served_hooks(api.FEATURE_HOOKS) == api.FEATURE_HOOKS
    monkeypatch.setitem(sys.modules, f"sglang.srt.{module}", None)
    left_out = api.FEATURE_HOOKS.items() - plugin.served_hooks(api.FEATURE_HOOKS).items()
    assert {hook.split(".")[-1] for _, hook in left_out} == hooks
