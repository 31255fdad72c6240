"""Every name of ComfyUI's that the pack depends on, with the feature that needs it.

No other module may reach ComfyUI's modules, except `nodes/base.py` for the node API. A `Name` can
be looked up, so it is checked at the start. A word, such as a key or an event, cannot: its feature
notices when it does not come. tests/host/test_fail_open.py changes each of both in a real ComfyUI.
"""

from __future__ import annotations

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from ...messages.message import Text, say

ATTENTION, OPS = "optimized_attention", "comfy.ops.scaled_dot_product_attention"
NODES, RESULTS = say("hook.running_node"), say("hook.node_results")
EVENTS, STEPS = say("hook.prompt_events"), say("hook.sampling_steps")
SERVICES, CUDNN = say("hook.services"), say("hook.cudnn")
CANCEL, LABELS, PAGE = say("feature.cancel"), say("feature.labels"), say("feature.page")
MEMORY, SEARCH, TOOLS = say("feature.memory"), say("feature.search"), say("feature.tools")
FILES, SPARSE = say("feature.files"), say("feature.sparse")
SOME_CALLS, OVERRIDES = say("feature.some_calls"), say("feature.overrides")

NEWEST_READ = (0, 47)  # for names that came after 0.33, in a release that we cannot tell
SOMETIMES = (sys.maxsize,)  # for names that a sound ComfyUI may lack
CORE = "comfy."  # how the name of each of its core modules begins
PACKAGES = ("comfy", "comfy_api", "comfy_execution", "comfy_extras")
_SERVER_MODULES = ("execution", "server", "nodes")

NAMES: list[Name] = []
WORDS: dict[str, Text] = {}  # each with its feature


class Misfit(RuntimeError):
    """A name is missing from this ComfyUI, or has changed."""


@dataclass(frozen=True)
class Name:
    """Something in one of ComfyUI's modules, and what the pack expects of it."""

    module: str
    path: str
    feature: Text
    passes: int | None = None  # how many arguments we call it with
    reads: str = ""  # its first parameters, where we watch or take its calls
    is_async: bool = False  # of one that we call
    since: tuple[int, ...] = ()  # the first release that is known to have it

    def __post_init__(self) -> None:
        NAMES.append(self)

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"

    @property
    def attribute(self) -> str:
        """The last part of its path."""
        return self.path.rpartition(".")[2]

    @property
    def needs_server(self) -> bool:
        """Whether a program that only uses ComfyUI's models may lack its module."""
        return self.module in _SERVER_MODULES

    def owner(self) -> Any:
        """Returns the module or class that holds it."""
        module = sys.modules.get(self.module)
        if module is None and is_loaded() and self.module.startswith(PACKAGES) and not self.since:
            module = importlib.import_module(self.module)
        inside = self.path.rpartition(".")[0]
        return attrgetter(inside)(module) if inside else module

    def get(self) -> Any:
        """Returns it, or raises Misfit."""
        try:
            found = getattr(self.owner(), self.attribute)
        except Exception:  # importing its module may raise anything
            raise Misfit(say("hook.name_missing", name=str(self))) from None
        if self.passes is not None and not _takes(found, self.passes, self.is_async):
            raise Misfit(say("hook.name_changed", name=str(self)))
        return found

    def find(self, default: Any = None) -> Any:
        """Returns it, or the default where it does not fit. The start has reported that."""
        try:
            return self.get()
        except Misfit:
            return default


class Marker(Name):
    """An attribute that ComfyUI gives to classes of nodes. Its own load before any pack does."""

    def owner(self) -> Any:
        return next((x for x in NODE_CLASSES.find({}).values() if self.path in dir(x)), None)


def _takes(function: Any, count: int, is_async: bool) -> bool:
    try:
        signature = inspect.signature(function)
        signature.bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # it is compiled code
        return True
    is_wrapper = str(signature).startswith("(*")  # another pack's, which may hide a coroutine
    return is_wrapper or inspect.iscoroutinefunction(inspect.unwrap(function)) == is_async


def _word(text: str, feature: Text) -> str:
    WORDS[text] = feature
    return text


def _words(text: str, feature: Text) -> tuple[str, ...]:
    return tuple(_word(each, feature) for each in text.split())


def is_loaded() -> bool:
    """Says whether this process runs ComfyUI's models, as its server or as a library."""
    return any(CORE + each in sys.modules for each in ("ops", "samplers", "model_management"))


def has_server() -> bool:
    """Says whether ComfyUI runs as itself, and not as another program's library."""
    program, root = getattr(sys.modules.get("__main__"), "__file__", None), folder()
    is_main = bool(program and root and Path(program).resolve() == root.resolve() / "main.py")
    return is_loaded() and (is_main or SERVER.find() is not None)


def version() -> tuple[int, ...]:
    """Returns ComfyUI's release, such as (0, 33), or nothing where it is not known."""
    return tuple(map(int, re.findall(r"\d+", str(VERSION.find("")))[:2]))


def misfits() -> Iterator[tuple[Name, Misfit]]:
    """Yields each name that this ComfyUI should have, and that does not fit."""
    release, is_library = version(), not has_server()
    for name in NAMES:
        if name.since <= release and not (is_library and name.needs_server):
            try:
                name.get()
            except Misfit as error:
                yield name, error


# The process
VERSION = Name("comfyui_version", "__version__", SERVICES, since=SOMETIMES)
_FLAGS = "comfy.cli_args"
ARGUMENTS = Name(_FLAGS, "args", SERVICES)
USER_FOLDER = Name("folder_paths", "get_user_directory", FILES, passes=0)
BACKEND_OF_FLAG = {
    Name(_FLAGS, "args.use_sage_attention", SERVICES): "sage",
    Name(_FLAGS, "args.use_flash_attention", SERVICES): "flash",
    Name(_FLAGS, "args.use_ck_attention", SERVICES, since=(0, 33)): "kitchen",
    Name(_FLAGS, "args.use_pytorch_cross_attention", SERVICES): "sdpa",
    Name(_FLAGS, "args.use_split_cross_attention", SERVICES): "comfy",
    Name(_FLAGS, "args.use_quad_cross_attention", SERVICES): "comfy",
}
GREEDY_FLAGS = tuple(
    Name(_FLAGS, f"args.{each}", MEMORY, since=(0, 33)).attribute
    for each in ("gpu_only", "highvram", "disable_dynamic_vram")
)
OWN_FRONTEND = _word("front_end_root", SERVICES)
_MODELS = "comfy.model_management"
RAISE_IF_CANCELLED = Name(_MODELS, "throw_exception_if_processing_interrupted", CANCEL, passes=0)
CANCELLATION = Name(_MODELS, "InterruptProcessingException", CANCEL)
TORCH_DEVICE = Name(_MODELS, "get_torch_device", TOOLS, passes=0)
FREE_MEMORY = Name(_MODELS, "free_memory", TOOLS, passes=2)
PROGRESS_BAR = Name("comfy.utils", "ProgressBar", TOOLS, passes=1)
SHOW_PROGRESS = Name("comfy.utils", "ProgressBar.update_absolute", TOOLS, passes=3)


def flag(name: str) -> Any:
    """Returns the value of one of ComfyUI's launch flags, or None."""
    return getattr(ARGUMENTS.find(), name, None)


def folder() -> Path | None:
    """Returns ComfyUI's own folder, if it is running."""
    file = getattr(sys.modules.get(USER_FOLDER.module), "__file__", None)
    return Path(file).parent if file else None


# Attention
_ATTENTION = "comfy.ldm.modules.attention"
_CONTRACT = "q k v heads mask attn_precision skip_reshape skip_output_reshape"
DEFAULT_ATTENTION = Name(_ATTENTION, "optimized_attention", ATTENTION, reads=_CONTRACT)
MASKED_ATTENTION = Name(_ATTENTION, "optimized_attention_masked", SOME_CALLS)
CHOOSER = Name(_ATTENTION, "optimized_attention_for_device", SOME_CALLS, passes=1)
WRAP_ATTN = Name(_ATTENTION, "wrap_attn", ATTENTION, passes=1)
PRECISION_FOR = Name(_ATTENTION, "get_attn_precision", ATTENTION, passes=2)
ON_TORCH = Name(_ATTENTION, "attention_pytorch", ATTENTION)
BASIC = Name(_ATTENTION, "attention_basic", SOME_CALLS)
SUB_QUAD = Name(_ATTENTION, "attention_sub_quad", SOME_CALLS)
ON_KITCHEN = Name(_ATTENTION, "attention_comfy_kitchen_int8", SOME_CALLS, since=(0, 33))
ON_SPARSE = Name(_ATTENTION, "attention_comfy_kitchen_sol", SPARSE, since=SOMETIMES)
CONTAINER = Name(_ATTENTION, "AttentionTensorContainer", ATTENTION, passes=1, since=(0, 33))
PEEK = Name(_ATTENTION, "AttentionTensorContainer.peek", ATTENTION, passes=1, since=(0, 33))
TAKE = Name(_ATTENTION, "AttentionTensorContainer.take", ATTENTION, passes=1, since=(0, 33))
HELD = Name(_ATTENTION, "AttentionTensorContainer.tensor", ATTENTION, since=(0, 33))
# What each of its functions runs. Any other is taken to be lossy.
RUNS = {
    ON_TORCH.path: "sdpa",
    ON_KITCHEN.path: "kitchen",
    _word("attention_xformers", ATTENTION): "xformers",
    **dict.fromkeys((BASIC.path, SUB_QUAD.path), "exact"),
    **dict.fromkeys(_words("attention_split attention_flash", ATTENTION), "exact"),
}
CONTAINER_FUNCTION = _word("container_function", ATTENTION)
INSIDE_WRAPPER = _word("_inside_attn_wrapper", ATTENTION)
OPTIONS = _word("transformer_options", ATTENTION)
OVERRIDE = _word("optimized_attention_override", OVERRIDES)
PREFERENCE = _word("preferred_attention", ATTENTION)
MAY_BE_LOSSY = _word("low_precision_attention", ATTENTION)
MODEL_OPTIONS = _word("model_options", LABELS)
_SET_OVERRIDE = "ModelPatcher.set_model_optimized_attention"
MODEL_PATCHES = _words("object_patches wrappers", LABELS)
CORES_OVERRIDE = Name("comfy.model_patcher", _SET_OVERRIDE, LABELS, since=(0, 33)).attribute
OPS_SDPA = Name("comfy.ops", "scaled_dot_product_attention", OPS)
SDPA_PRIORITY = Name("comfy.ops", "SDPA_BACKEND_PRIORITY", CUDNN, since=SOMETIMES)
SPLIT_ATTENTION = Name("comfy.ldm.modules.diffusionmodules.model", "slice_attention", SOME_CALLS)

# Execution
ENTER_NODE = Name("comfy_execution.utils", "CurrentNodeContext.__enter__", NODES, reads="self")
LEAVE_NODE = Name("comfy_execution.utils", "CurrentNodeContext.__exit__", NODES, reads="self")
RUNNING_NODE = Name("comfy_execution.utils", "get_executing_context", NODES, passes=0)
PROGRESS = Name("comfy_execution.progress", "get_progress_state", NODES, passes=0)
_GRAPH = "comfy_execution.graph"
GET_NODE = Name(_GRAPH, "DynamicPrompt.get_node", NODES, passes=2)
HAS_NODE = Name(_GRAPH, "DynamicPrompt.has_node", NODES, passes=2)
DISPLAY_ID = Name(_GRAPH, "DynamicPrompt.get_display_node_id", NODES, passes=2)
PARENT_ID = Name(_GRAPH, "DynamicPrompt.get_parent_node_id", NODES, passes=2)
REAL_ID = Name(_GRAPH, "DynamicPrompt.get_real_node_id", NODES, passes=2)
QUEUED = Name(_GRAPH, "DynamicPrompt.get_original_prompt", NODES, passes=1)
RUN_NODE = Name(
    "execution", "get_output_data", RESULTS, reads="prompt_id unique_id obj input_data_all"
)
RUN_PROMPT = Name(
    "execution", "PromptExecutor.execute_async", EVENTS, reads="self prompt prompt_id extra_data"
)
ADD_MESSAGE = Name("execution", "PromptExecutor.add_message", EVENTS, reads="self event data")
CACHED_EVENT = _word("execution_cached", EVENTS)
FINISHED, STOPPED, FAILED = _words(
    "execution_success execution_interrupted execution_error", EVENTS
)
PNG_INFO = _word("extra_pnginfo", EVENTS)
SAMPLE_STEP = Name(
    "comfy.samplers", "calc_cond_batch", STEPS, reads="model conds x_in timestep model_options"
)
SIGMAS, _SAMPLING, _TO_SIGMA = _words("sample_sigmas model_sampling percent_to_sigma", STEPS)
_DYNPROMPT, _LIST_INDEX = _words("dynprompt list_index", NODES)
percent_to_sigma = attrgetter(f"{_SAMPLING}.{_TO_SIGMA}")  # of a model


def running_prompt() -> tuple[str, Any]:
    """Returns the id of the prompt that is running, and its graph with all expansions so far."""
    progress = PROGRESS.get()()
    return progress.prompt_id, getattr(progress, _DYNPROMPT)


def running_node() -> tuple[str, str, int]:
    """Returns the ids of the prompt and of the node, and the item of a list that it runs on."""
    context = RUNNING_NODE.get()()
    return context.prompt_id, str(context.node_id), getattr(context, _LIST_INDEX) or 0


def node_result(result: Any) -> tuple[list[Any], bool, bool]:
    """Reads RUN_NODE's result: the outputs, whether it expanded, and whether it is pending."""
    outputs, _, has_expanded, is_pending = result[:4]
    if not (type(outputs) is list and type(has_expanded) is type(is_pending) is bool):
        raise Misfit(say("hook.name_changed", name=str(RUN_NODE)))
    return outputs, has_expanded, is_pending


def as_node_result(outputs: list[Any]) -> tuple[Any, ...]:
    """Makes RUN_NODE's result for a node that gave these outputs and nothing else."""
    return outputs, {}, False, False


# Nodes
NODE_CLASSES = Name("nodes", "NODE_CLASS_MAPPINGS", NODES)
NODE_TITLES = Name("nodes", "NODE_DISPLAY_NAME_MAPPINGS", LABELS)
NODES_MODULE = Marker("nodes", "RELATIVE_PYTHON_MODULE", LABELS).path
SWITCHES = _words("ComfySwitchNode ComfySoftSwitchNode", NODES)

# Its log, from which the doctor learns of packs that failed to load
FAILED_PACK_LINE = (
    r"Cannot import (.+?) module for custom nodes|Error while calling comfy_entrypoint in (.+?): "
    r"|Failed to execute startup-script: (.+?) / "
)
PACK_TABLE_HEADING = "Import times for custom nodes"

# The server
SERVER = Name("server", "PromptServer.instance", PAGE)
SEND = Name("server", "PromptServer.send_sync", PAGE, passes=3)
ROUTES = Name("server", "PromptServer.instance.routes", PAGE)


def send(event: str, data: Any) -> None:
    """Sends an event to every open page, if there is a server."""
    if (server := SERVER.find()) and (send_sync := SEND.find()):
        send_sync(server, event, data)


# Find the fastest setting, which refuses to start if one of these does not fit
_QUEUE = "PromptServer.instance.prompt_queue"
SERVER_LOOP = Name("server", "PromptServer.instance.loop", SEARCH)
QUEUE_UPDATED = Name("server", "PromptServer.instance.queue_updated", SEARCH, passes=0)
_REPLACER = "PromptServer.instance.node_replace_manager"
REPLACE_NODES = Name("server", f"{_REPLACER}.apply_replacements", SEARCH, 1, since=(0, 33))
QUEUE_LOCK = Name("server", f"{_QUEUE}.mutex", SEARCH)
WAITING = Name("server", f"{_QUEUE}.queue", SEARCH)
RUNNING = Name("server", f"{_QUEUE}.currently_running", SEARCH)
HISTORY = Name("server", f"{_QUEUE}.history", SEARCH)
UNQUEUE = Name("server", f"{_QUEUE}.delete_queue_item", SEARCH, passes=1)
INTERRUPT = Name("nodes", "interrupt_processing", SEARCH, passes=0)
VALIDATE = Name("execution", "validate_prompt", SEARCH, passes=3, is_async=True)
MERGE_RETURNS = Name("execution", "get_output_from_returns", SEARCH, passes=2)
BLOCKER = Name("execution", "ExecutionBlocker", SEARCH, passes=1)
TEMP_FOLDER = Name("folder_paths", "get_temp_directory", SEARCH, passes=0)
INPUT_FOLDER = Name("folder_paths", "input_directory", SEARCH)
OUTPUT_FOLDER = Name("folder_paths", "output_directory", SEARCH)
LOCATE_OUTPUT = Name("folder_paths", "get_output_directory", SEARCH, passes=0)
NAME_A_FILE = Name("folder_paths", "get_save_image_path", SEARCH, passes=2)
PAID_FLAG = Marker("nodes", "API_NODE", SEARCH).path
LOOP_BODY, PAID_PACKAGE = _words("_loop_body comfy_api_nodes", SEARCH)


def holds(item: Any, prompt_id: str) -> bool:
    """Says whether an item of the queue is this prompt's, wherever in it the id lies."""
    return prompt_id in (item if isinstance(item, tuple | list) else vars(item).values())


def read_history(entry: Any) -> tuple[dict[str, Any], str, dict[str, Any]]:
    """Returns the nodes of an entry of the history, and its last event with that event's data."""
    try:
        event, data = entry["status"]["messages"][-1]
        return next(each for each in entry["prompt"] if isinstance(each, dict)), event, data
    except (LookupError, StopIteration, TypeError, ValueError):
        cause = say("hook.name_changed", name=str(HISTORY))
        raise ValueError(say("search.no_queue", error=cause)) from None


def steps_done(prompt_id: str) -> tuple[int, int] | None:
    """Returns the step of a prompt's running node and its number of steps, if it counts any."""
    with suppress(AttributeError, LookupError, TypeError):  # the page then shows the node alone
        progress = PROGRESS.get()()
        for state in list(progress.nodes.values()) if progress.prompt_id == prompt_id else ():
            if state["state"].value == "running" and state["max"] > 1:
                return int(state["value"]), int(state["max"])
    return None


# Memory
DYNAMIC_VRAM = Name("comfy.memory_management", "aimdo_enabled", MEMORY, since=(0, 33))
MALLOC_GRAPHS = Name("comfy.model_prefetch", "MALLOC_GRAPHS", MEMORY, since=NEWEST_READ)
PAUSE_GRAPH = Name("comfy.model_prefetch", "pause_malloc_graph", MEMORY, 0, since=NEWEST_READ)
IS_RECORDING, GRAPH_PEAK = _words("_comfy_active peak_used", MEMORY)
GRAPH_ERROR = _word("aimdo memory compile error", MEMORY)

# Models. A model that these no longer describe is reported where `sparse` runs on it.
MODEL_CLASSES = "comfy.ldm."
VAE_CLASSES = r"^comfy\.ldm\..*(vae|autoencoder)"
TEXT_ENCODER_CLASSES = r"^comfy\.(sd\.CLIP$|sd1_clip\.|text_encoders\.)"
FLUX, CHROMA, HUNYUAN = _words("Flux Chroma HunyuanVideo", SPARSE)
QWEN, QWEN_21 = _words("QwenImageTransformer2DModel QwenImage21Transformer2DModel", SPARSE)
# The arguments of `forward`: a model's picture and texts, and each block's text and picture.
PICTURE, TEXTS = "x", ("context", *_words("txt_byt5 clip_fea", SPARSE))
TWO_STREAMS = {
    _word("DoubleStreamBlock", SPARSE): ("txt", "img"),
    _word("QwenImageTransformerBlock", SPARSE): ("encoder_hidden_states", "hidden_states"),
}
PATCH_SIZE, BLOCKS = _words("patch_size double_blocks", SPARSE)
H3_LAYOUT, H3_PAYLOAD = _words("minimax_h3_layout minimax_payload", SPARSE)
IMAGE_SLICE, REFERENCE_TOKENS = _words("img_slice reference_image_num_tokens", SPARSE)
REFERENCES, REFERENCE, IMAGE_SLOTS = _words("ref_latents ref_latent image_slots", SPARSE)
GUIDING_FRAME, IS_TEXT_LAST = _words("guiding_frame_index flipped_img_txt", SPARSE)
SPARSE_METHOD, SPARSE_NODE_FILE = _words("comfy_kitchen_sol nodes_sparse_attention.py", SPARSE)
