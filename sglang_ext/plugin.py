"""The plugin's entry point. `srt.compat` lists the functions of SGLang that it hooks."""

import importlib
import logging
import os
import pkgutil
from collections.abc import Mapping

from sglang_ext.srt import compat
from sglang_ext.srt.compat import targets

logger = logging.getLogger(__name__)
# SGLang loads plugins in each of its processes, which inherit this from the first.
_WARNED = "SGLANG_EXT_WARNED"

applied: list[str] = []  # the targets that are hooked in this process


def register() -> None:
    """Apply our hooks, or stop the start: SGLang would only log a failure, and serve on."""
    if problem := compat.mismatch():
        _stand_aside(problem)
        return
    try:
        _register_platform()
        if not _is_set("SGLANG_EXT_DISABLE"):
            _register_features()
    except Exception as error:
        raise SystemExit(f"sglang-ext cannot start: {error!r}") from error


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "0").lower() not in ("", "0", "false")


def _stand_aside(problem: str) -> None:
    if _is_set("SGLANG_EXT_REQUIRE"):
        raise SystemExit(problem)
    if _is_set("SGLANG_EXT_DISABLE"):
        return
    apply_hooks(targets.OTHER_RELEASE_HOOKS, "sglang_ext.srt.hooks")
    if not _is_set(_WARNED):
        os.environ[_WARNED] = "1"
        logger.warning("%s The plugin is off, and a request with its keys is refused.", problem)


def prepare_platform() -> bool:
    """Return whether the platform is ours. Some hooked modules need this before their import."""
    from sglang.srt.platforms import current_platform

    if is_ours := type(current_platform).__module__ == "sglang_ext.platform.cpu":
        current_platform.prepare_sglang()
    return is_ours


def _register_platform() -> None:
    if not prepare_platform():
        return
    apply_hooks(targets.PLATFORM_HOOKS, "sglang_ext.platform")
    for target, function in targets.PLATFORM_FUNCTIONS.items():
        setattr(*locate(target), pkgutil.resolve_name(f"sglang_ext.platform.{function}"))


def _register_features() -> None:
    from sglang_ext.srt.compat import api

    if api.envs.SGLANG_RUST_SERVER.get():
        raise SystemExit(
            "sglang-ext cannot run under SGLANG_RUST_SERVER, which replaces the processes that "
            "it extends. Unset that, or set SGLANG_EXT_DISABLE=1."
        )
    from sglang_ext.srt.hooks.tokenizer import routes
    from sglang_ext.srt.managers.scheduler.remasking.algorithm import Remasking
    from sglang_ext.srt.managers.tokenizer import req_state

    apply_hooks(served_hooks(api.FEATURE_HOOKS), "sglang_ext.srt.hooks")
    api.SchedulerOutputStreamer.has_additional_customized_info = True
    api.algo_name_to_cls["Remasking"] = Remasking
    # A request that uses none of our features keeps these defaults, and costs us nothing.
    api.Req.ext_state = api.ScheduleBatch.ext_step = api.GenerateReqInput.ext_prompt = None
    api.GenerateReqInput.ext_route = req_state.NO_ROUTE
    api.GenerateReqInput.ext_keys = req_state.NO_KEYS
    routes.add_routes()
    # SGLang's extra HTTP workers load no plugins, only this module.
    os.environ.setdefault("SGLANG_HTTP_SERVER_APP_PATH", "sglang_ext.srt.compat.worker_app:app")


def served_hooks(table: Mapping[str, str]) -> dict[str, str]:
    """Return the table less the parts that SGLang does without when their packages are missing."""
    kept = dict(table)
    for module in targets.OPTIONAL_MODULES:
        try:
            importlib.import_module(f"sglang.{module}")
        except ImportError:
            kept = {name: hook for name, hook in kept.items() if not name.startswith(f"{module}.")}
    return kept


def apply_hooks(table: Mapping[str, str], package: str) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    originals = {target: getattr(*locate(target)) for target in table}
    for target, hook in table.items():
        function = pkgutil.resolve_name(f"{package}.{hook}")
        HookRegistry.register(f"sglang.{target}", function, HookType.AROUND)
    HookRegistry.apply_hooks()
    for target, original in originals.items():
        if getattr(*locate(target)) is original:
            raise SystemExit(f"sglang-ext cannot start: SGLang did not let it hook sglang.{target}")
        applied.append(target)


def locate(target: str) -> tuple[object, str]:
    """Return the owner and the name of an attribute that must exist."""
    path, _, name = f"sglang.{target}".rpartition(".")
    try:
        owner = pkgutil.resolve_name(path)
        getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise SystemExit(
            f"sglang-ext cannot start: sglang.{target} is missing ({error}). "
            f"It needs unmodified SGLang {' or '.join(compat.RELEASES)}."
        ) from error
    return owner, name
