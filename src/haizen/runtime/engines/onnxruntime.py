"""ONNX Runtime, on the CPU and on CUDA."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from haizen.core.errors import SetupError
from haizen.core.tensors import Shapes, Tensors
from haizen.host import cpu
from haizen.host.memory import is_frugal
from haizen.runtime.engines.base import Precision, distribution_version

_CUDA = "CUDAExecutionProvider"


class _Session:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._names = [output.name for output in session.get_outputs()]

    def run(self, feeds: Tensors) -> Tensors:
        return dict(zip(self._names, self._session.run(self._names, feeds), strict=True))


def _options(threads: int) -> Any:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)  # Failures reach us as exceptions.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # Threads that spin between runs would take cores from decoding and from the front.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_cpu_mem_arena = options.enable_mem_pattern = not is_frugal()
    return options


def unoptimised_session(model: bytes, folder: Path) -> _Session:
    """Opens a graph that was changed in memory, without optimisations. Its weights must be in `folder`."""
    import onnxruntime

    options = _options(cpu.cores())
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return _Session(onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]))


def fold_constants(graph: Path, folder: Path) -> Path:
    """Writes a graph into `folder` with constants and batch norms folded, so that its layers are whole."""
    import onnxruntime

    options = _options(1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded := folder / "folded.onnx")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "folded.bin")
    options.add_session_config_entry("session.disable_prepacking", "1")
    onnxruntime.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])
    return folded


class OnnxRuntime:
    specializes = False
    runs_optimised_graphs = True

    def version(self) -> str | None:
        return distribution_version("onnxruntime-gpu", "onnxruntime")

    def precisions(self) -> Sequence[Precision]:
        return ("float32", "int8")

    def load(
        self, graph: Path, precision: Precision, *, threads: int, streams: int, shapes: Shapes | None
    ) -> _Session:
        import onnxruntime

        options = _options(threads)
        if precision == "reference":
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if precision == "int8":  # GELU by tanh is quicker, and its error is far below int8's own.
            options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
        return _Session(self._open(graph, options))

    def _open(self, graph: Path, options: Any) -> Any:
        import onnxruntime

        # On a CPU, the fused kernel takes four times as long as the addition and the norm that it replaces.
        options.add_session_config_entry("optimization.disable_specified_optimizers", "SkipLayerNormFusion")
        return onnxruntime.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])

    def quantize(self, graph: Path, calibration: Sequence[Tensors], folder: Path, spared: int) -> Path:
        """Quantises a convolutional network. `compiler.int8` takes every other graph."""
        import onnx
        from onnxruntime import quantization

        quantized = folder / "graph.onnx"
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            model = onnx.load(folded := fold_constants(graph, Path(scratch)), load_external_data=False)
            # Layers are excluded by name, so each needs a unique one.
            for number, node in enumerate(model.graph.node):
                node.name = f"{node.name}/{number}"
            onnx.save(model, folded)
            convolutions = [node.name for node in model.graph.node if node.op_type == "Conv"]
            excluded = convolutions[: max(spared, cpu.int8_sums_saturate())]
            if 1 < spared < len(convolutions):
                # To round the tensors between those convolutions would bring most of their error back.
                names = [node.name for node in model.graph.node]
                excluded = names[: names.index(convolutions[spared])]
            feeds = iter(calibration)
            reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
            quantization.quantize_static(
                folded,
                quantized,
                reader,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                op_types_to_quantize=["Conv", "Add", "Relu", "Clip", "MaxPool", "Concat"],
                nodes_to_exclude=excluded,
                extra_options={"CalibMovingAverage": True, "CalibMovingAverageConstant": 0.1},
            )
        return quantized


class OnnxRuntimeCuda(OnnxRuntime):
    runs_optimised_graphs = False

    def version(self) -> str | None:
        library = distribution_version("onnxruntime-gpu")
        if not library or not Path("/dev/nvidiactl").exists():
            return None
        # Another card has other kernels, so it counts as another version.
        cards = {
            file.read_text().splitlines()[0].partition(":")[2].strip()
            for file in Path("/proc/driver/nvidia/gpus").glob("*/information")
        }
        return " ".join([library, *sorted(cards)])

    def precisions(self) -> Sequence[Precision]:
        return ("float32",)

    def _open(self, graph: Path, options: Any) -> Any:
        import onnxruntime

        onnxruntime.preload_dlls()
        # TF32, the default on recent cards, is not float32.
        session = onnxruntime.InferenceSession(str(graph), options, providers=[(_CUDA, {"use_tf32": 0})])
        if _CUDA not in session.get_providers():
            raise SetupError("ONNX Runtime could not start CUDA; check the CUDA and cuDNN libraries")
        session.disable_fallback()
        return session
