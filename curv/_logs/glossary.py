"""A one-line description of each tag, and the tags of TensorBoard's summary group."""

from curv._logs import model_tags, probe_tags, rate_tags

GLOSSARY = {
    "Curvature": {
        "H_l2": "sharpness, the top eigenvalue of H",
        "H_erank": "how many directions are sharp, tr H / H_l2",
        "H_rank": "eigenvalues of H above the cutoff",
        "H_fro": "Frobenius norm of H",
        "grad_curv": "curvature along the gradient",
        "newton_curv": "curvature along the Newton direction",
        "iH_l2": "top eigenvalue of the damped inverse of H",
        "iH_fro": "Frobenius norm of the damped inverse of H",
    },
    "Gradient noise": {
        "sigma_l2": "top eigenvalue of Σ",
        "sigma_erank": "how many directions are noisy, tr Σ / sigma_l2",
        "fisher_l2": "top eigenvalue of the empirical Fisher",
        "diversity": "mean squared norm of an example's gradient, over that of g",
        "noise_variance_pinv": "noise in units of curvature, tr(H⁺Σ)",
        "lyap_erank": "in how many directions SGD fluctuates near a minimum, the effective rank of X",
        "rho": "mismatch of noise and curvature, parameters / lyap_erank: 1 if they match, at most the parameter count",
        "rho_rank": "mismatch of noise and curvature in H's rank, H_rank / lyap_erank: 1 if they match",
    },
    "Batch size (of this batch; critical_batch predicts)": {
        "batch_openai": "where larger batches stop paying, tr(HΣ) / gᵀHg",
        "batch_jain_simple": "where larger batches stop paying if noise matches curvature, 1 + H_erank",
        "batch_jain_full": "where larger batches stop paying, allowing for their mismatch, 1 + rho × H_erank",
    },
    "Step size (plain SGD only)": {
        "step_openai": "best rate along the gradient, 1 / grad_curv",
        "step_div_inf": "the rate above which the full batch diverges, 2 / H_l2",
        "step_div_1": "roughly where a batch of one diverges, 2 / tr H",
        "step_div_1_adjusted": "the limit for a batch of one, lowered for mismatched noise, step_div_1 / rho",
        "regret_gradient": "how far the loss falls in the best gradient step",
        "regret_newton": "how far the loss falls in a Newton step",
    },
    "Magnitudes": {
        "grad_fro": "norm of the gradient g",
        "newton_fro": "norm of the Newton direction",
        "param_fro": "norm of the parameters",
        "sparsity": "share of the layer's outputs that are not positive",
        "mean_activation": "mean of the layer's inputs",
        "mean_backprop": "mean of the loss's gradient at the layer's output",
    },
}
TRAINING = {
    "train/loss": "the loss that was backpropagated",
    "train_loss": "the loss on the training data",
    "val_loss": "the loss on held-out data",
    "val_accuracy": "the share of held-out examples that are classified correctly",
    "train/learning_rate": "the optimizer's learning rate",
    "train/loss_scale": "the GradScaler's scale, which halves whenever a gradient is not finite",
    "train/grad_norm": "norm of the whole gradient",
    "train/batch_size": "examples in an update",
    "hessian/sharpness": "top eigenvalue of the loss's Hessian",
    "hessian/preconditioned_sharpness": "the same for D^-½ H D^-½, where Adam or RMSprop divides its update by D",
    "hessian/max_learning_rate": "the ceiling: above it training can blow up. The best rate is often far lower",
    "hessian/density": "how the Hessian's eigenvalues are distributed",
    "curv/overhead": "the time that curv added, as a share of the training's",
    "time/stats": "milliseconds that a round spent on its statistics",
    "time/log": "milliseconds that a round spent on logging them",
    "time/train": "milliseconds that a round spent on training",
    "time/validate": "milliseconds that a round spent on the held-out data",
    "noise_scale": "the batch size at which the gradient is half noise, in examples",
    "covered_share": "the share of the squared gradient norm that the noise scale covers",
    "noise_ratio": "the noise scale over the batch size: above 1, most of a step's gradient is noise",
    "noise_scale_low": "lower end of the noise scale's 95% interval",
    "noise_scale_high": "upper end of the noise scale's 95% interval",
}
CHECKS = rate_tags.MEANINGS | model_tags.MEANINGS | probe_tags.MEANINGS
LAYERS = {
    "grad_share": "the layer's share of the squared gradient norm",
    "noise_share": "the layer's share of the gradient's variance",
    "sharpness_share": "the layer's share of the sharpest direction",
    "update_ratio": "norm of the layer's update over that of its weights",
    "weight_scale": "size of the layer's weights, as a multiple of one that keeps the size of its input",
    "shard_grad_share": "grad_share within the first rank's part of the sharded weights",
    "shard_update_ratio": "update_ratio of the first rank's part of the layer",
    "shard_weight_scale": "weight_scale of the first rank's part of the layer",
}
SPECTRA = {
    "hess": "log10 of the nonzero eigenvalues of H, the curvature: −4 means 0.0001",
    "sigma": "log10 of the nonzero eigenvalues of Σ, the gradient noise: −4 means 0.0001",
    "lyap": "log10 of the nonzero eigenvalues of X, noise over curvature: −4 means 0.0001",
    "spectra": "eigenvalues of H, Σ and X by rank, on log-log axes",
}
# Maps a tag to its name in TensorBoard's summary group, which is sorted by name.
SUMMARY = {
    "train/loss": "1_loss",
    "train_loss": "1_train_loss",
    "val_accuracy": "1_val_accuracy",
    "val_loss": "1_val_loss",
    "train/learning_rate": "2_learning_rate",
    "hessian/max_learning_rate": "2_learning_rate_ceiling",
    "hessian/sharpness": "2_sharpness",
    "total/H_l2": "2_sharpness_H_l2",
    "total/noise_scale": "3_noise_scale",
    "total/spectra": "3_spectra",
    "total/hess": "4_log10_eigenvalues_of_H",
}
# Keyed by the whole tag, or by the part after its last slash.
MEANINGS = TRAINING | CHECKS | LAYERS | SPECTRA
MEANINGS |= {name: line for group in GLOSSARY.values() for name, line in group.items()}
INTRODUCTION = """\
**H** is the Gauss-Newton Hessian, **g** the mean gradient, **Σ** the covariance of the examples' gradients,
and **X** the solution of HX + XH = 2Σ. The histograms `hess`, `sigma` and `lyap` count the **log10** of their
nonzero eigenvalues; the picture `spectra` plots them by rank. `total` is all parameters as one block.
"""


def meaning(tag: str) -> str:
    """The description of `tag`, or "" for an unknown one."""
    return MEANINGS.get(tag) or MEANINGS.get(tag.rpartition("/")[2], "")


def glossary_markdown() -> str:
    tables = [
        f"#### {group}\n\n| Statistic | Meaning |\n| --- | --- |\n"
        + "".join(f"| `{name}` | {line} |\n" for name, line in statistics.items())
        for group, statistics in (
            {"Training": TRAINING, "Advice and checks": CHECKS, "Layers": LAYERS} | GLOSSARY
        ).items()
    ]
    return "\n".join([INTRODUCTION, *tables])
