"""Where SGLang's head for a model is not the one that transformers gives it."""

import logging
from contextlib import suppress
from typing import Any

import torch

logger = logging.getLogger(__name__)
_UNTIE = """--json-model-override-args '{"tie_word_embeddings": false}'"""


def match_form(model: Any) -> None:
    """Give SGLang's Transformers backend the model's own scale and cap, before any graph is made.

    It knows two config keys for them. Where the head is more than that, `conflict` says so.
    """
    from sglang_ext import heads

    try:
        with torch.device("cpu"):  # SGLang makes its own device the default while it loads
            form = heads.form_of(heads.without_weights(model.config, trust_remote_code=True))
        model.ext_head_is_own = form.is_bare and form.vocab_size >= model.vocab_size
    except Exception:
        logger.warning("This model's head cannot be checked, so scoring is off.", exc_info=True)
        model.ext_head_is_own = False
    if model.ext_head_is_own:
        model.logits_processor.logit_scale = form.scale
        model.logits_processor.final_logit_softcapping = form.softcap


def conflict(model: Any, config: Any) -> str | None:
    if not getattr(model, "ext_head_is_own", True):
        return "this model's head, which SGLang's Transformers backend does not reproduce"
    if getattr(config.hf_text_config, "tie_word_embeddings", False) and _stores_a_head(config):
        return f"a config that ties the head, beside another head in the checkpoint (see {_UNTIE})"
    return None


def _stores_a_head(config: Any) -> bool:
    """Return whether the checkpoint has a head that differs from its embedding."""
    from sglang_ext import heads

    with suppress(OSError, ValueError):  # weights may come in any form, or from nowhere
        find = heads.finder(config.model_path, config.revision, local_files_only=True)
        files = heads.files_of(find, config.model_path)
        ends = "lm_head.weight", ("embed_tokens.weight", "wte.weight")
        names = [min((name for name in files if name.endswith(end)), key=len) for end in ends]
        head, embedding = (heads.read(find, files[name], name, rows=256) for name in names)
        return head.dtype == embedding.dtype and not torch.equal(head, embedding)
    return False
