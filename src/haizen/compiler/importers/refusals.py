"""Refuse a model from its config files, before its weights are fetched, with the shortest way to serve it."""

import importlib.util
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers import purposes
from haizen.compiler.importers.hub_task import task_of
from haizen.compiler.importers.purposes import Purpose, architecture_of, purpose_of, takes, with_model_py
from haizen.core.errors import SetupError
from haizen.core.model_spec import ModelSpec
from haizen.serialization.text import preview
from haizen.tasks.base import TASKS
from haizen.tasks.config import TaskConfig
from haizen.tasks.config_files import UnknownTask, read_config
from haizen.tasks.recognition import recognise
from haizen.tasks.tensors.config import TensorsConfig

_NO_TASK = "haizen has no task for it"
_ADAPTER_FILE = "adapter_config.json"
_READABLE_MODEL = re.compile(
    r".*\.(onnx|haizen|pt2?|pb|keras|h5|tflite)|(pytorch_)?model[-.].*(safetensors|bin)"
)
_PEFT_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "ForFeatureExtraction",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
}


def task_by_config(files: ModelFiles, is_a_graph: bool = False) -> tuple[TaskConfig, UnknownTask | None]:
    """Asks the tasks, with no graph read. Returns bare tensors, and any reason, if none takes the model."""
    taken = takes(files)
    if not is_a_graph and taken != "audio":
        return task_of(files, takes_images=taken != "text")
    if not is_a_graph and _named_task_takes(files) == "text":  # That task would blame a missing tokenizer.
        files = replace(files, spec=ModelSpec())
    try:
        return recognise(files, purposes.family_of_a_graph(files) if is_a_graph else "audio"), None
    except UnknownTask as reason:
        return TensorsConfig(), reason


def refuse_another_librarys_format(files: ModelFiles) -> None:
    """Refuses the formats that only diffusers, llama.cpp or PEFT can load."""
    if "model_index.json" in files.names:
        name = preview(read_config(files, "model_index.json").get("_class_name"))
        raise SetupError(
            f"{files.source} is a diffusers pipeline ({name}), and haizen has no task for it. To serve it, "
            f"{with_model_py(purposes.DIFFUSION, files)}"
        )
    models = [name for name in files.names if _READABLE_MODEL.fullmatch(name)]
    # An export beside an adapter is taken to include it, unless the base model's weights lie there too.
    is_exported = any(name.endswith((".onnx", ".haizen")) for name in models)
    has_weights = any(name.endswith((".safetensors", ".bin")) for name in models)
    if _ADAPTER_FILE in files.names and (has_weights or not is_exported):
        raise _refusal_of_an_adapter(files)
    if not models and (ggufs := [name for name in files.names if name.endswith(".gguf")]):
        raise refusal_of_gguf(files, min(ggufs, key=lambda name: "q4_k_m" not in name.lower()))


def check_weights(files: ModelFiles, has_one_graph: bool) -> bool:
    """Returns whether a library's weights can be imported. If not, the folder's one ONNX graph is served.

    Raises a SetupError if neither can be, or if no task takes a model whose bare graph would be of no use.
    """
    config, purpose, taken = read_config(files, "config.json"), purpose_of(files), takes(files)
    obstacle = _why_transformers_cannot_load(config)
    is_bare = files.spec.task == "tensors"
    if _named_task_takes(files) == "image" and taken in ("text", "audio"):
        raise SetupError(f"{files.source} cannot do the task {files.spec.task}, because it takes {taken}")
    if purpose.is_one_run and not obstacle and not files.spec.task:
        return True  # It is served with a task or as bare tensors, and the importer finds out which.
    task, reason = task_by_config(files)
    has_a_task = not isinstance(task, TensorsConfig)
    is_exportable = not obstacle and (has_a_task or taken in ("image", "text"))
    if (has_a_task or is_bare or purpose.is_one_run) and (is_exportable or has_one_graph):
        return is_exportable
    problems = [obstacle] if obstacle else []
    if not has_a_task and not purpose.is_one_run:
        is_about_a_module = reason and "modules.json" in files.names
        problems.insert(0, f"haizen cannot reproduce it, because {reason}" if is_about_a_module else _NO_TASK)
    has_a_graph = has_one_graph or (is_exportable and not config.get("is_encoder_decoder"))
    raise _refusal(files, purpose, problems, has_a_graph)


def check_graphs(files: ModelFiles, count: int) -> None:
    """Refuses a generator's ONNX export, unless a task takes it or --task tensors asks for its one graph."""
    if not purposes.writes_text(read_config(files, "config.json")) or files.spec.task == "tensors":
        return
    if isinstance(task_by_config(files)[0], TensorsConfig):
        original = replace(files, source="hf:OWNER/ORIGINAL")
        problems = [_NO_TASK, "Its ONNX export has no loop, so use the repository that it was exported from"]
        raise _refusal(files, purpose_of(files), problems, count == 1, original)


def _refusal(
    files: ModelFiles,
    purpose: Purpose,
    problems: list[str],
    has_a_graph: bool,
    loads: ModelFiles | None = None,
) -> SetupError:
    config = read_config(files, "config.json")
    name, first, *others = architecture_of(config), *problems
    sentences = [f"{files.source} is {purpose.noun}{name and f' ({name})'}, and {first}"]
    sentences += [each if each.startswith("haizen") else each[0].upper() + each[1:] for each in others]
    sentences += ["--task tensors would serve its bare graph"] * has_a_graph
    if config.get("quantization_config"):
        purpose = replace(purpose, needs=f"{purpose.needs}, and the package for its quantisation")
    trusts_code = _needs_its_own_code(config)
    lead = "To serve it, read that code, then" if trusts_code else "To serve it,"
    if not purpose.code:
        return SetupError(
            ". ".join([*sentences, f"{lead} write a model.py whose `predict` calls its library"])
        )
    return SetupError(
        ". ".join([*sentences, f"{lead} {with_model_py(purpose, loads or files, trusts_code)}"])
    )


def _named_task_takes(files: ModelFiles) -> str | None:
    if not (name := files.spec.task):
        return None
    signature = getattr(TASKS[name], "signature", None)
    return TASKS[name].compiler().family or (signature.takes if signature else None)


def _why_transformers_cannot_load(config: dict[str, Any]) -> str:
    if _needs_its_own_code(config):
        return "it needs the Python code in its repository, which haizen never runs"
    if settings := config.get("quantization_config"):
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        return (
            f"its weights are quantised{f' by {preview(method)}' if method else ''}, which haizen cannot "
            "read. Given the original model and --samples, haizen makes its own int8"
        )
    return ""


def _needs_its_own_code(config: dict[str, Any]) -> bool:
    """A repository may keep its code although transformers has since gained the class, which is then used."""
    classes = config.get("auto_map")
    if not isinstance(classes, dict) or not any(key.startswith("AutoModel") for key in classes):
        return False
    if not (library := importlib.util.find_spec("transformers")) or not library.origin:
        return True
    # Importing this list of classes would take seconds.
    known = Path(library.origin).parent / "models/auto/modeling_auto.py"
    return f'"{architecture_of(config)}"' not in known.read_text(encoding="utf-8")


def _refusal_of_an_adapter(files: ModelFiles) -> SetupError:
    adapter = read_config(files, _ADAPTER_FILE)
    base = purposes.plain_name(adapter.get("base_model_name_or_path")) or "BASE"
    kind = adapter.get("task_type")
    start = f"{files.source} holds a PEFT adapter for {base}"
    if kind == "CAUSAL_LM":
        purpose = replace(purposes.COMPLETION, needs="haizen's torch extra, and the package peft")
        return SetupError(
            f"{start}, a text generator, and {_NO_TASK}. To serve it, {with_model_py(purpose, files)}"
        )
    code = (
        "import peft, transformers\n"
        f"model = peft.AutoPeftModel{_PEFT_CLASSES.get(str(kind), '')}.from_pretrained(MODEL)\n"
        'model.merge_and_unload().save_pretrained("merged")\n'
    )
    if kind in _PEFT_CLASSES:
        code += f'transformers.AutoTokenizer.from_pretrained({json.dumps(base)}).save_pretrained("merged")'
    return SetupError(
        f"{start}, and haizen serves only whole models. Run this, and then `haizen serve merged`"
        f"{purposes.as_a_block(code, files)}"
    )


def refusal_of_gguf(files: ModelFiles, name: str) -> SetupError:
    if files.source.startswith("hf:"):
        load = f"Llama.from_pretrained(MODEL, filename={json.dumps(name)})"
    else:
        load, files = "Llama(MODEL)", replace(files, names=(name,), is_folder=False)
    code = (
        f"import llama_cpp\nmodel = llama_cpp.{load}\ndef predict(text: str):\n"
        '    reply = model.create_chat_completion([{"role": "user", "content": text}])\n'
        '    return reply["choices"][0]["message"]["content"]'
    )
    return SetupError(
        f"{files.source} holds only GGUF weights, which are for llama.cpp. Serve the model that they were "
        f"converted from or, for a chat model, {with_model_py(Purpose('', code, 'llama-cpp-python'), files)}"
    )


def refusal_of_several_models(files: ModelFiles, models: list[str]) -> SetupError:
    problem = f"{files.source} holds several model files; give one of: {', '.join(models[:8])}"
    if not files.source.startswith("hf:"):
        return SetupError(problem)
    repository, revision = purposes.repository_of(files)
    name = purposes.plain_name(min(models, key=len))
    return SetupError(
        f"{problem}. To take one with its settings, run `hf download {repository}"
        f"{revision and ' --revision '}{revision} --include '{name}*' --include '*.json' --local-dir model`, "
        "and then `haizen serve model`"
    )
