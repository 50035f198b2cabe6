"""How tags are arranged in TensorBoard: the summary group and the Custom Scalars page."""

from collections.abc import Set

from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from curv._logs.glossary import GLOSSARY, LAYERS, SUMMARY
from curv._logs.log_entry import stored_tag

# TensorBoard sorts digits and underscores before letters, so nothing shorter comes before `0_bias`.
SUMMARY_GROUP = "0__summary"
OVERVIEW = {
    "loss": ("train/loss", "train_loss", "val_loss"),
    "learning rate and its ceiling": ("train/learning_rate", "hessian/max_learning_rate"),
    "sharpness": ("hessian/sharpness", "total/H_l2"),
    "noise scale and batch size": ("total/noise_scale", "noise_scale", "train/batch_size"),
}
# These get separate charts, because their scales differ too much to share a linear axis.
BLOCKS = {"total": "total", "weights": ".*weight", "biases and others": "(?!total/).*(?<!weight)"}


def cards(tag: str) -> list[str]:
    """The TensorBoard tags for `tag`: its own, and a copy in the summary group if it is in `SUMMARY`."""
    return [stored_tag(tag), *([f"{SUMMARY_GROUP}/{SUMMARY[tag]}"] if tag in SUMMARY else [])]


def custom_scalars(tags: Set[str]) -> Layout:
    """The Custom Scalars layout for these tags. Only the overview starts open, since open charts are slow."""
    names = {tag.rpartition("/")[2] for tag in tags}
    groups = {
        "Overview": {title: [f"{tag}$" for tag in shown if tag in tags] for title, shown in OVERVIEW.items()},
        "Layers": {name: [f".*/{name}$"] for name in LAYERS if name in names},
    }
    for group, statistics in GLOSSARY.items():
        groups[group] = {
            f"{name}: {kind}": [f"{prefix}/{name}$"]
            for name in statistics
            if name in names
            for kind, prefix in BLOCKS.items()
        }
    layout = Layout()
    for group, patterns in groups.items():
        if charts := [{"title": title, "multiline": {"tag": shown}} for title, shown in patterns.items() if shown]:
            layout.category.add(title=group, chart=charts, closed=group != "Overview")
    return layout
