"""The public names of `curv`."""

from curv._analyze.entry import analyze
from curv._capture.rules import register_rule
from curv._classic import least_squares, truncated_lyapunov_rho
from curv._critical.entry import critical_batch
from curv._curvature.entry import curvature
from curv._curvature.operator import Operator
from curv._dataset.comparison import compare_gradients
from curv._dataset.influence import influence
from curv._dataset.scores import example_scores
from curv._errors import CurvError
from curv._logs.run_log import RunLog
from curv._monitor.ddp_hook import DDPGradientStatsHook
from curv._monitor.monitor import Monitor
from curv._page import write_page
from curv._per_example import gradient_variance, per_example_grads, per_example_gram, per_example_sq_norms
from curv._report.report import Block, Report, load_report
from curv._snr.entry import gradient_snr, policy_gradient_loss, rollout_snr
from curv._stats.estimate import Estimate
from curv._stats.noise_scale import GradientNoiseScale
from curv._tune.entry import tune
from curv._tune.result import load_tuning

__all__ = [
    "Block",
    "CurvError",
    "DDPGradientStatsHook",
    "Estimate",
    "GradientNoiseScale",
    "Monitor",
    "Operator",
    "Report",
    "RunLog",
    "analyze",
    "compare_gradients",
    "critical_batch",
    "curvature",
    "example_scores",
    "gradient_snr",
    "gradient_variance",
    "influence",
    "least_squares",
    "load_report",
    "load_tuning",
    "per_example_grads",
    "per_example_gram",
    "per_example_sq_norms",
    "policy_gradient_loss",
    "register_rule",
    "rollout_snr",
    "truncated_lyapunov_rho",
    "tune",
    "write_page",
]
