"""`export`: a run's policies as PEFT adapters, each with the template of its input."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import traverse_util

from bilevel_jax.builder import Experiment
from bilevel_jax.errors import BilevelError
from bilevel_jax.models.lora import Adapter
from bilevel_jax.parts import NO_PARTS, Parts
from bilevel_jax.policies.language import LanguageParams
from bilevel_jax.policies.template import PAST_ACTION, PromptTemplate
from bilevel_jax.policy_builder import get_action_template, get_question_template
from bilevel_jax.runs.trained import open_trained_run
from envs_jax.common.files import PathLike, translate_write_errors, write_text_atomic


def export(
    run: PathLike,
    out: PathLike,
    *,
    checkpoint: str | int = "latest",
    env: Any = None,
    parts: Parts = NO_PARTS,
    trust_code: bool = False,
) -> list[str]:
    """Writes `out/action` and `out/prompt`, for each that is a language model, and lists them.

    The other arguments are those of `evaluate`.
    """
    output_directory = Path(out).expanduser()
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise BilevelError(f"{output_directory} exists and is not empty. Choose another directory.")
    with open_trained_run(
        run, parts, trust_code, env, checkpoint=checkpoint, uses_thoughts=True
    ) as trained:
        trainer, state, _, description = trained
        experiment, config = trainer.experiment, trainer.config
    spec, questions = experiment.env, experiment.reasoner.questions
    has_thoughts = experiment.reasoner.uses_thoughts
    thought = "{thought}" if has_thoughts and not config.acts_alone else None
    action = get_action_template(config, spec, getattr(spec, "actions", None))
    prompt = get_question_template(config, questions)
    observation = "{history}" * bool(action.action_count) + "{observation}"
    templates: dict[str, dict[str, Any]] = {
        "action": {
            "input": _escape_braces(action).format_text([observation], thought),
            "candidates": action.candidates,
            "history": action.action_count,
            "history_step": f"{{observation}} {PAST_ACTION} ",
        },
        "prompt": {
            "input": _escape_braces(prompt).format_text(["{observations}"], None),
            "candidates": prompt.candidates,
            "questions": questions,
            "history": config.history,
        },
    }
    written, tokenizer = [], experiment.model.tokenizer
    for name, template in templates.items():
        params = getattr(getattr(state, name), "params", None)
        if isinstance(params, LanguageParams) and (has_thoughts or name == "action"):
            policy = getattr(config, name)
            template |= {"temperature": policy.temperature, "normalization": policy.normalization}
            before, after = map(_escape_text, tokenizer.text_frame)
            template["input"] = before + template["input"] + after
            template["add_special_tokens"] = tokenizer.adds_special_tokens
            template["candidate_prefix"] = tokenizer.candidate_prefix
            template["terminate_prefixes"] = config.terminate_prefixes
            template["bias"] = None if params.bias is None else params.bias.tolist()
            template["thoughts"] = (
                description["thoughts"] if thought or name == "prompt" else "none"
            )
            template["iteration"] = description["iteration"]
            _write_adapter(output_directory / name, params.adapter, experiment, template)
            written.append(str(output_directory / name))
    if not written:
        raise BilevelError(f"This run of {config.method} has no language model as a policy.")
    return written


def _escape_text(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _escape_braces(template: PromptTemplate) -> PromptTemplate:
    prefix, *suffix = map(_escape_text, (template.prefix, *template.suffix))
    return template._replace(prefix=prefix, suffix=tuple(suffix))


def _write_adapter(
    directory: Path, adapter: Adapter, experiment: Experiment, template: dict[str, Any]
) -> None:
    config, backbone = experiment.config, experiment.model.backbone
    name_format = "base_model.model.{}.lora_{}.weight"
    tensors = {
        name_format.format(backbone.get_module_name(path[:-1], layer), path[-1].upper()): matrix
        for path, stack in traverse_util.flatten_dict(adapter.factors).items()
        for layer, matrix in enumerate(np.asarray(stack))
    }
    paths = {path[-2]: path[:-1] for path in traverse_util.flatten_dict(adapter.factors)}
    modules = [backbone.get_module_name(paths[target], 0) for target in config.lora.targets]
    peft_config = {
        "peft_type": "LORA",
        "task_type": backbone.peft_task_type,
        "base_model_name_or_path": config.model,
        "revision": config.model_revision,
        "r": config.lora.rank,
        "lora_alpha": config.lora.alpha,
        "target_modules": [name.rpartition(".")[-1] for name in modules],
    }
    for name, values in (("adapter_config.json", peft_config), ("template.json", template)):
        write_text_atomic(directory / name, json.dumps(values, indent=2) + "\n")
    with translate_write_errors(path := directory / "adapter_model.safetensors"):
        path.write_bytes(safetensors.numpy.save(tensors))
