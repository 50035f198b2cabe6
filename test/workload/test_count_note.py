"""Where no self-check confirms the number of examples, the result says what was counted."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curv


def counted(result):
    return " ".join(note for note in result.notes if "counted" in note)


def tuned(model, data, step):
    return curv.tune(model, data, training_step=step, optimizer=torch.optim.SGD(model.parameters(), 0.1), seconds=2)


def seq2seq():
    model = nn.ModuleList([nn.Embedding(9, 4), nn.GRU(4, 4), nn.GRU(4, 4), nn.Linear(4, 9)])
    embed, encoder, decoder, head = model

    def step(batch):
        source, target = batch
        states = decoder(embed(target[:-1]), encoder(embed(source))[1])[0]
        return F.cross_entropy(head(states).flatten(0, 1), target[1:].flatten())

    return model, step


@pytest.mark.parametrize("target_length", [7, 5])
def test_time_first_batches(target_length):
    model, step = seq2seq()
    data = [(torch.randint(9, (7, 4)), torch.randint(9, (target_length, 4))) for _ in range(6)]
    for result in curv.critical_batch(model, data, training_step=step), tuned(model, data, step):
        assert "(7, 4): 7 in a batch" in counted(result) and "has 4 examples" in counted(result)
    data = [(source.T, target.T) for source, target in data]
    sizes = curv.critical_batch(model, data, training_step=lambda batch: step([each.T for each in batch]))
    assert sizes.examples == 6 * 4 and not counted(sizes)


def test_graphs_with_a_loss_for_each_node_too():
    model = nn.ModuleList([nn.Linear(3, 4), nn.Linear(4, 2), nn.Linear(4, 2)])

    def step(batch):
        nodes = model[0](batch["x"]).tanh()
        graphs = nodes.new_zeros(4, 4).index_add(0, batch["graph"], nodes)
        return F.cross_entropy(model[1](nodes), batch["node_y"]) + F.cross_entropy(model[2](graphs), batch["y"])

    graph = torch.tensor([0] * 5 + [1] * 2 + [2] * 3 + [3])
    data = [
        {"x": torch.randn(11, 3), "graph": graph, "node_y": torch.randint(2, (11,)), "y": torch.randint(2, (4,))}
        for _ in range(6)
    ]
    assert "(11, 3): 11 in a batch" in counted(curv.critical_batch(model, data, training_step=step))
    sizes = curv.critical_batch(model, [{"y": batch["y"], **batch} for batch in data], training_step=step)
    assert sizes.examples == 6 * 4 and not counted(sizes)


@pytest.mark.parametrize("kind", ["autoencoder", "features", "tokens"])
def test_batch_norm_and_contrastive_batches_get_no_note(kind):
    model = nn.EmbeddingBag(9, 5) if kind == "tokens" else nn.Sequential(nn.Linear(5, 5))
    if kind == "autoencoder":
        model.append(nn.BatchNorm1d(5))

    def step(batch):
        if kind == "autoencoder":
            return F.mse_loss(model(batch[0]), batch[1])
        return F.cross_entropy(model(batch[0]) @ model(batch[1]).T, torch.arange(len(batch[0])))

    data = [tuple(torch.randint(9, (2, 8, 5)) if kind == "tokens" else torch.randn(2, 8, 5)) for _ in range(6)]
    sizes = curv.critical_batch(model, data, training_step=step)
    assert "whole batches of 8" in sizes.notes[0] and not counted(sizes)
