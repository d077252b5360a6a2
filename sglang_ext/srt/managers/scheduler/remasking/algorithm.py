"""`Remasking`, as SGLang's registry of diffusion algorithms knows it."""

from typing import TYPE_CHECKING, Any

from sglang_ext.srt.compat import api

if TYPE_CHECKING:
    from sglang_ext.srt.managers.scheduler.remasking.loop import Denoiser

MAX_RUNNING_REQUESTS = 64


class Remasking(api.DllmAlgorithm):
    # `BlockAttention` attends under any of these names. SGLang reads them for its other choices.
    required_attention_backend = "triton"
    supported_attention_backends = ("triton", "torch_native")

    denoiser: "Denoiser"

    @classmethod
    def configure_server_args(cls, server_args: Any) -> None:
        """Turn off prefill graphs, which no pass would use: prompts are read in blocks too."""
        args = api.resolving_view(server_args)
        graphs = api.with_phase(
            args.cuda_graph_config, api.GraphPhase.PREFILL, backend=api.GraphBackend.DISABLED
        )
        api.declare_resolution(server_args, "Remasking", cuda_graph_config=graphs)
        if args.max_running_requests is None:
            api.declare_resolution(
                server_args, "Remasking", max_running_requests=MAX_RUNNING_REQUESTS
            )

    def run(self, model_runner: Any, forward_batch: Any, algo_states: Any = None) -> Any:
        """Launch one pass. Its tokens come later, in `Denoiser.collect`."""
        if forward_batch.forward_mode.is_idle():
            output = model_runner.forward(forward_batch)
        else:
            output = self.denoiser.launch(forward_batch)
        return output.logits_output, [], None, None, output.can_run_graph
