"""The libraries that the observer watches. To observe another, add a row to WRAPPED.

Every Python process of a job loads this at start-up, so it imports nothing. It names each function
of the observer as "FILE.FUNCTION" within this folder.
"""

_LIGHTNING = "trainer.connectors.logger_connector.logger_connector"
_LIGHTNING_HANDLERS = {"_LoggerConnector.log_metrics": "scalars.lightning_metrics"}
_TENSORBOARD_HANDLERS = {
    "FileWriter.add_summary": "scalars.tensorboard_summary",
    "SummaryWriter.add_scalars": "scalars.tensorboard_group",
}

# For each module: the id of the part that an error turns off, and the handler of each of its
# functions. A handler gets a hooks.Call after each call. A function that is missing is skipped.
WRAPPED = {
    "torch.autograd.anomaly_mode": (
        "anomaly_mode",
        {
            "detect_anomaly.__enter__": "anomaly.switched",
            "detect_anomaly.__exit__": "anomaly.switched",
            "set_detect_anomaly.__init__": "anomaly.switched",
            "set_detect_anomaly.__exit__": "anomaly.switched",
        },
    ),
    "torch.distributed.distributed_c10d": (
        "stacks",
        {"_new_process_group_helper": "patches.group_created"},
    ),
    "torch.distributed.checkpoint.state_dict_saver": (
        "pauses",
        {
            "save": "patches.checkpointed",
            "save_state_dict": "patches.checkpointed",
            "async_save": "patches.saves_in_background",
        },
    ),
    # ZeRO steps the inner optimizer once for each group of parameters, and may step it while the
    # engine is built. A wrapper hides the steps within it.
    "deepspeed.runtime.engine": (
        "steps",
        {
            "DeepSpeedEngine._take_model_step": "patches.step_called",
            "DeepSpeedEngine._configure_optimizer": "patches.ignore",
        },
    ),
    "torch.distributed.device_mesh": ("work", {"DeviceMesh.__init__": "replicas.mesh_created"}),
    "torchdata.stateful_dataloader.stateful_dataloader": (
        "data_loaders",
        {"StatefulDataLoader.__iter__": "patches.loader_started"},
    ),
    "transformers.generation.utils": (
        "generation",
        {"GenerationMixin.generate": "patches.generated"},
    ),
    "diffusers.pipelines.pipeline_utils": (
        "pipelines",
        {"DiffusionPipeline.register_modules": "patches.pipeline_created"},
    ),
    # A distributed checkpoint steps a new optimizer once, to create its state.
    "torch.distributed.checkpoint.state_dict": ("steps", {"_init_optim_state": "patches.ignore"}),
    "deepspeed.launcher.runner": (
        "deepspeed_launcher",
        {"parse_args": "deepspeed.arguments_parsed"},
    ),
    # Each has its own part, as their calls lie within each other.
    "torch._dynamo.exc": ("dynamo_errors", {"Unsupported.__init__": "compiler.error_created"}),
    "torch._dynamo.output_graph": (
        "graph_breaks",
        {"OutputGraph.compile_subgraph": "compiler.graph_ended"},
    ),
    "torch._dynamo.symbolic_convert": (
        "graph_breaks_in_loops",
        {
            "InstructionTranslatorBase.has_backedge": "compiler.loop_checked",
            "InstructionTranslatorBase.maybe_has_backedge": "compiler.loop_checked",
        },
    ),
    "torch._dynamo.convert_frame": (
        "recompilations",
        {
            "get_and_maybe_log_recompilation_reason": "compiler.guards_failed",
            "get_and_maybe_log_recompilation_reasons": "compiler.guards_failed",
            "format_error_msg": "compiler.function_skipped",
        },
    ),
    "torch._inductor.cudagraph_utils": (
        "skipped_cuda_graphs",
        {"log_cudagraph_skip_and_bump_counter": "compiler.cuda_graphs_skipped"},
    ),
    "safetensors.torch": ("pauses", {"save_file": "patches.checkpointed"}),
    "torch.utils.tensorboard.writer": ("logged_metrics", _TENSORBOARD_HANDLERS),
    "tensorboardX.writer": ("logged_metrics", _TENSORBOARD_HANDLERS),
    "wandb.sdk.wandb_run": ("logged_metrics", {"Run.log": "scalars.wandb_log"}),
    "mlflow.tracking.client": (
        "logged_metrics",
        {
            "MlflowClient.log_metric": "scalars.mlflow_metric",
            "MlflowClient.log_batch": "scalars.mlflow_batch",
        },
    ),
    f"lightning.pytorch.{_LIGHTNING}": ("logged_metrics", _LIGHTNING_HANDLERS),
    f"pytorch_lightning.{_LIGHTNING}": ("logged_metrics", _LIGHTNING_HANDLERS),
}

# The modules that need more than wrappers, each with a function that is given the module.
PATCHED = {"torch": "patches.patch_torch", "torch._dynamo": "hooks.hide_from_dynamo"}

# The same for the pass of `check=true`, which runs in place of the observer.
PATCHED_FOR_CHECK = {
    "torch": "check.start.start",
    "torch._dynamo": "hooks.hide_from_dynamo",
    "torch._inductor.config": "check.randomness.use_eager_numbers",
    "random": "check.randomness.seed_python",
    "numpy.random": "check.randomness.seed_numpy",
}

# The same for a job that must create no run in the user's own projects.
PATCHED_FOR_TRACKERS = {
    "wandb": "trackers.disable_wandb",
    "mlflow.tracking._tracking_service.registry": "trackers.redirect_mlflow",
    "mlflow.tracking._model_registry.registry": "trackers.redirect_mlflow",
}

# The same for `speedups`, under the observer and in the pass alike.
PATCHED_FOR_SPEEDUPS = {"torch": "speedups.start.start", "torch._dynamo": "hooks.hide_from_dynamo"}
