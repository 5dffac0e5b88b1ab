"""What one model's MXFP4 layers share in a worker: a count for the log, the rotations, and the kernels to compile."""

from collections import Counter

from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled

from mxfp4_mm.integrations.vllm.checkpoint import Checkpoint
from mxfp4_mm.integrations.vllm.preparation import Preparation
from mxfp4_mm.integrations.vllm.rotations import LayerRotations

logger = init_logger("vllm.mxfp4_mm")  # vLLM configures only the loggers under its own.

# These fill a model's parameters with what it held after loading, which would then be packed a second time.
SAVED_STATES = "sharded_state", "runai_streamer_sharded"


class Inventory:
    def __init__(self, checkpoint: Checkpoint) -> None:
        engine = get_current_vllm_config()
        if engine.offload_config.uva.cpu_offload_gb or engine.offload_config.prefetch.offload_group_size:
            raise ValueError("mxfp4_mm cannot offload packed weights: drop --cpu-offload-gb and --offload-group-size")
        if (load_format := engine.load_config.load_format) in SAVED_STATES:
            raise ValueError(f"mxfp4_mm cannot use --load-format {load_format}: serve the original checkpoint")
        self.format, self.lora, self.is_dummy = checkpoint.scheme.format, engine.lora_config, load_format == "dummy"
        self.codes_name, self.max_tokens = self.format.codes, engine.scheduler_config.max_num_batched_tokens
        self.reloads_directly = direct_reload_enabled()
        self.revision = engine.model_config.revision if engine.model_config.model == checkpoint.model else None
        self.rotations = LayerRotations(checkpoint, self.revision, engine.load_config.download_dir)
        self.layers: Counter[tuple[str, int]] = Counter()  # by kind and activation bits
        self.preparation, self.is_loaded = Preparation(), False

    def close(self) -> None:
        """Called as layers are packed, by when the model is built and all are counted."""
        if not self.is_loaded:
            self.rotations.check_all_applied()
            counts = [f"{kind} layers with {bits}-bit activations: {n}" for (kind, bits), n in self.layers.items()]
            logger.info_once("mxfp4_mm runs this model's MXFP4 layers (%s)", "; ".join(counts))
        self.preparation.finish()
        self.is_loaded = True
