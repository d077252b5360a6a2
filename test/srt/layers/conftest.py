"""Spares Triton's interpreter two kinds of work that change no result and take half of its time."""

import dataclasses

import pytest
from triton.runtime import interpreter


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    # It checks every integer operation for overflow, and outside debug mode drops the answer.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)

    # It patches the language at every call of a helper. Once for each launch and module will do.
    patch_lang, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_lang(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
