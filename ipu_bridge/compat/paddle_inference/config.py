"""`Config`: which model to load, and Paddle's settings as options of `compile`."""

from __future__ import annotations

import copy
import enum
from pathlib import Path
from typing import Any

from ipu_bridge.base.checks import count
from ipu_bridge.base.files import StrPath, as_path
from ipu_bridge.compat import settings
from ipu_bridge.compat.missing import Adapter
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.reading import open_source


class PrecisionType(enum.Enum):
    Float32 = 0
    Int8 = 1
    Half = 2
    Bfloat16 = 3


class Config(Adapter):
    """Takes a folder, a program and its weights, a folder and a prefix in it, or another Config."""

    Precision = PrecisionType

    def __init__(self, model: StrPath | Config = "", params: StrPath | None = None) -> None:
        self._folder = self._program = self._weights = ""
        self._buffers: tuple[bytes, bytes | None] | None = None
        self._translated: dict[str, Any] = {}  # Paddle's settings, under our names
        self._own: dict[str, Any] = {}
        self._ipus: int | None = None  # of all replicas together
        self._micro_batch = 1
        self._ir_optim, self._threads, self._is_quiet = True, 1, False
        if isinstance(model, Config):
            vars(self).update({name: copy.copy(value) for name, value in vars(model).items()})
        elif model:
            self.set_model(model, params)

    def set_model(self, model: StrPath, params: StrPath | None = None) -> None:
        self._buffers = None
        if params is None:
            self._folder, self._program, self._weights = str(model), "", ""
        else:
            self._folder, self._program, self._weights = "", str(model), str(params)

    def set_prog_file(self, path: StrPath) -> None:
        self._program = str(path)

    def set_params_file(self, path: StrPath) -> None:
        self._weights = str(path)

    def set_model_buffer(
        self, program: bytes | str, program_size: int, params: bytes, params_size: int
    ) -> None:
        data = program.encode() if isinstance(program, str) else program
        self._buffers = (data[:program_size], params[:params_size] or None)

    def model_dir(self) -> str:
        return self._folder

    def prog_file(self) -> str:
        return self._program

    def params_file(self) -> str:
        return self._weights

    def model_from_memory(self) -> bool:
        return self._buffers is not None

    def set_ipu_bridge_options(self, **options: Any) -> None:
        """Keywords of `ipu_bridge.compile`. They win over every other setting."""
        self._own |= settings.checked(options, "set_ipu_bridge_options")

    def enable_ipu(
        self,
        ipu_device_num: int = 1,
        ipu_micro_batch_size: int = 1,
        ipu_enable_pipelining: bool = False,
        ipu_batches_per_step: int = 1,
    ) -> None:
        self._ipus = count("ipu_device_num", ipu_device_num)
        self._micro_batch = count("ipu_micro_batch_size", ipu_micro_batch_size)
        self._translated["pipelining"] = bool(ipu_enable_pipelining)
        self._translated["batches_per_step"] = count("ipu_batches_per_step", ipu_batches_per_step)

    def set_ipu_config(
        self,
        ipu_enable_fp16: bool = False,
        ipu_replica_num: int = 1,
        ipu_available_memory_proportion: float = 1.0,
        ipu_enable_half_partial: bool = False,
        ipu_enable_model_runtime_executor: bool = False,
    ) -> None:
        """The last argument chose between two of Paddle's executors, and has no effect."""
        self._translated |= {
            "precision": "fp16" if ipu_enable_fp16 else "fp32",
            "replicas": count("ipu_replica_num", ipu_replica_num),
            "available_memory_proportion": ipu_available_memory_proportion,
            "partials": "half" if ipu_enable_half_partial else "float",
        }

    def enable_use_gpu(
        self,
        memory_pool_init_size_mb: int,
        device_id: int = 0,
        precision_mode: Any = PrecisionType.Float32,
    ) -> None:
        """The model runs on the IPU all the same, in this precision."""
        self._set_precision(precision_mode)

    def enable_tensorrt_engine(
        self,
        workspace_size: int = 2**30,
        max_batch_size: int = 1,
        min_subgraph_size: int = 3,
        precision_mode: Any = PrecisionType.Float32,
        use_static: bool = False,
        use_calib_mode: bool = True,
        use_cuda_graph: bool = False,
    ) -> None:
        """Only the precision has an effect."""
        self._set_precision(precision_mode)

    def _set_precision(self, mode: Any) -> None:
        name = getattr(mode, "name", mode)  # so that Paddle's own enumeration will do
        if name == "Half":
            self._translated["precision"] = "fp16"
        elif name != "Float32":
            raise OptionError(f"The precision {name} is not supported. Use Float32 or Half.")

    def enable_low_precision_io(self, x: bool = True) -> None:
        if x:
            raise OptionError("enable_low_precision_io is not supported: ports keep their dtypes.")

    def switch_ir_optim(self, x: bool = True) -> None:
        self._ir_optim = bool(x)

    def ir_optim(self) -> bool:
        return self._ir_optim

    def set_cpu_math_library_num_threads(self, threads: int) -> None:
        self._threads = threads

    def cpu_math_library_num_threads(self) -> int:
        return self._threads

    def disable_glog_info(self) -> None:
        self._is_quiet = True

    def glog_info_disabled(self) -> bool:
        return self._is_quiet

    def _tune(self, *arguments: Any, **keywords: Any) -> None:
        """This tunes Paddle's own engines and changes no result, so it has no effect."""

    delete_pass = disable_gpu = enable_memory_optim = set_optimization_level = _tune
    enable_mkldnn = disable_mkldnn = set_mkldnn_cache_capacity = set_mkldnn_op = _tune
    enable_onednn = disable_onednn = set_onednn_cache_capacity = set_onednn_op = _tune
    disable_mkldnn_fc_passes = disable_onednn_fc_passes = set_optim_cache_dir = _tune
    enable_onnxruntime = disable_onnxruntime = enable_ort_optimization = _tune
    enable_new_executor = enable_new_ir = enable_cinn = switch_ir_debug = _tune
    switch_specify_input_names = switch_use_feed_fetch_ops = _tune
    set_trt_dynamic_shape_info = enable_tensorrt_memory_optim = _tune

    def _never(self) -> bool:
        """No other engine or device is ever used."""
        return False

    use_gpu = use_xpu = mkldnn_enabled = onednn_enabled = _never
    tensorrt_engine_enabled = onnxruntime_enabled = _never

    def _source(self) -> Any:
        """The model, as `compile` takes it."""
        if self._buffers:
            return self._buffers
        if self._program and as_path(self._program).is_dir():
            return Path(self._program, self._weights)
        if self._program:
            return (self._program, self._weights) if self._weights else self._program
        if not self._folder:
            raise OptionError("The Config has no model. Call set_model or set_model_buffer.")
        return self._folder

    def _options(self) -> dict[str, Any]:
        options = dict(self._translated)
        replicas = options.get("replicas", 1)
        if self._ipus is not None:
            options["num_ipus"] = max(1, self._ipus // replicas)
        path = Path(self._program or self._folder).as_posix()
        ours = settings.from_environment("" if self._buffers else path) | self._own
        rows = self._micro_batch * replicas * options.get("batches_per_step", 1)
        if rows > 1 and not ours.keys() & {"batch_size", "input_shapes", "example_inputs"}:
            # As in Paddle, a batch that the file fixes wins over the micro-batch size.
            inputs = open_source(self._source(), ends=ours.get("outputs") or ()).inputs
            if any(spec.has_free_batch for spec in inputs):
                options["batch_size"] = self._micro_batch
        return options | ours
