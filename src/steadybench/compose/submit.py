"""Hands jobs to Hydra's submitit plug-in, and does not wait for them."""

import os
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode

from steadybench.compose.cluster_job import Job
from steadybench.compose.grid import Grid
from steadybench.compose.overrides import written
from steadybench.core.errors import SteadybenchError


def submit(grid: Grid, kind: str, job: Job, positions: list[int], variables: dict[str, str]) -> list[Any]:
    """submitit's jobs, one for each position. `kind` is `slurm` or `local`."""
    from unittest import mock

    import submitit

    loader = grid.composer.search.loader
    settings = ["hydra.output_subdir=null", "hydra/job_logging=disabled", f"hydra.sweep.dir={written(job.folder)}"]
    carrier = loader.load_configuration(None, [*settings, f"hydra/launcher=submitit_{kind}"], RunMode.MULTIRUN)
    carrier.hydra.launcher.merge_with(grid.base.keys.raw["launcher"])
    context = HydraContext(config_loader=loader, callbacks=Callbacks())
    launcher = Plugins.instance().instantiate_launcher(context, job, carrier)
    jobs: list[Any] = []
    map_array = submitit.AutoExecutor.map_array

    def submit_only(*arguments: Any) -> list[Any]:
        # Left alone, the plug-in waits for its jobs in silence and gives up on all when one fails.
        jobs.extend(map_array(*arguments))
        return []

    with mock.patch.object(submitit.AutoExecutor, "map_array", submit_only), mock.patch.dict(os.environ, variables):
        try:
            launcher.launch([[f"+point={position}"] for position in positions], initial_job_idx=positions[0])
        except (RuntimeError, OSError) as error:
            raise SteadybenchError(
                f"The jobs could not be submitted: {error} Run this where sbatch works and check the "
                "hydra.launcher keys, or try hydra/launcher=submitit_local."
            ) from None
    return jobs
