"""`future-leak` and `examples-mix`: each bug beside the same model without it, and healthy models that look alike."""

import pytest
import torch
import torch.nn.functional as F
from followed import following, verdict_on
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

B, T, V, D = 6, 10, 7, 8
LEAK, MIX = "future-leak", "examples-mix"


def tried(folder, layers, loss, steps=3):
    """The verdict of a trial. `loss(*layers)` draws a batch."""
    model = nn.ModuleList(layers)
    with following(folder, probes=True, steps=steps):
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.01)
        for _ in range(steps):
            optimizer.zero_grad()
            loss(*layers).backward()
            optimizer.step()
    return verdict_on(folder).runs[0]


def block(**options):
    return nn.TransformerEncoderLayer(D, 2, D, **{"batch_first": True} | options)


def text(length=T + 1):
    return torch.randint(V, (B, length))


def mask(length=T, diagonal=1):
    return torch.ones(length, length, dtype=torch.bool).triu(diagonal)


def drawn(*shape):
    return torch.randn(50, *shape)[torch.randperm(50)[:B]]


def labels(*shape):
    return torch.randint(V, (B, *shape))


def language_model(middle, run):
    def loss(embed, middle, head):
        tokens = text()
        return F.cross_entropy(head(run(middle, embed(tokens[:, :-1]))).mT, tokens[:, 1:])

    return [nn.Embedding(V, D), middle, nn.Linear(D, V)], loss


def no_mask(bug):
    return language_model(block(), lambda layer, x: layer(x, None if bug else mask()))


def mask_off_by_one(bug):
    return language_model(block(), lambda layer, x: layer(x, mask(diagonal=1 + bug)))


def checkpointed(bug):
    return language_model(block(), lambda layer, x: checkpoint(layer, x, None if bug else mask(), use_reentrant=False))


def bidirectional(bug):
    return language_model(nn.GRU(D, D // (1 + bug), batch_first=True, bidirectional=bug), lambda rnn, x: rnn(x)[0])


def frozen_embedding(bug):
    layers, loss = bidirectional(bug)
    layers[0].requires_grad_(False)
    return layers, loss


def convolution_with_batch_norm(bug):
    layers = nn.Sequential(nn.ConstantPad1d((1, 1) if bug else (2, 0), 0), nn.Conv1d(D, D, 3), nn.BatchNorm1d(D))
    return language_model(layers, lambda layers, x: layers(x.mT).mT)


def time_first_with_ignored_prompt(bug):
    def loss(embed, layer, head):
        tokens, prefix = text(T).T.contiguous(), mask()
        prefix[:, : 7 if bug else 3] = False
        targets = F.pad(tokens, (0, 0, 0, 1), value=-100)[1:].clone()
        targets[:2] = -100
        return F.cross_entropy(head(layer(embed(tokens), prefix)).view(-1, V), targets.view(-1))

    return [nn.Embedding(V, D), block(batch_first=False), nn.Linear(D, V)], loss


def unshifted_labels(bug):
    def loss(embed, layer, head):
        tokens = text()
        scores = head(layer(embed(tokens[:, :-1]), mask())).log_softmax(-1)
        return -scores.gather(-1, (tokens[:, :-1] if bug else tokens[:, 1:])[..., None]).mean()

    return [nn.Embedding(V, D), block(), nn.Linear(D, V)], loss


def selected_by_a_mask(bug):
    def loss(embed, layer, head):
        tokens = text()
        is_real = torch.arange(T) < torch.arange(T - B + 1, T + 1)[:, None]
        scores = head(layer(embed(tokens[:, :-1]), None if bug else mask()))
        return F.cross_entropy(scores[is_real], tokens[:, 1:][is_real])

    return [nn.Embedding(V, D), block(), nn.Linear(D, V)], loss


def one_hot_labels(bug):
    def loss(embed, layer, head):
        tokens = text()
        scores = head(layer(embed(tokens[:, :-1]), None if bug else mask())).log_softmax(-1)
        return -(F.one_hot(tokens[:, 1:], V) * scores).sum(-1).mean()

    return [nn.Embedding(V, D), block(), nn.Linear(D, V)], loss


def one_hot(bug):
    def loss(rnn, head):
        tokens = text()
        return F.cross_entropy(head(rnn(F.one_hot(tokens[:, :-1], V).float())[0]).mT, tokens[:, 1:])

    return [nn.LSTM(V, D, batch_first=True, bidirectional=bug), nn.Linear(D + D * bug, V)], loss


def forecast(bug):
    def loss(convolution):
        series = torch.randn(B, 2, T + 1)
        return (convolution(series[..., :-1])[..., :T] - series[:, :1, 1:]).square().mean()

    return [nn.Conv1d(2, 1, 3, padding=1 if bug else 2)], loss


def encoder_decoder(bug):
    def loss(embed, encoder, decoder, head):
        tokens = text()
        hidden = decoder(embed(tokens[:, :-1]), encoder(embed(tokens)), None if bug else mask())
        return F.cross_entropy(head(hidden).mT, tokens[:, 1:])

    return [nn.Embedding(V, D), block(), nn.TransformerDecoderLayer(D, 2, D, batch_first=True), nn.Linear(D, V)], loss


def tagger_with_positions(bug):
    def loss(embed, position, layer, head):
        return F.cross_entropy(head(layer(embed(text(T)) + position(torch.arange(T)))).mT, labels(T))

    return [nn.Embedding(V, D), nn.Embedding(T, D), block(batch_first=not bug), nn.Linear(D, V)], loss


def language_model_across_examples(bug):
    return language_model(nn.LSTM(D, D, batch_first=not bug), lambda rnn, x: rnn(x)[0])


def recurrent_classifier(bug):
    def loss(rnn, head):
        return F.cross_entropy(head(rnn(torch.randn(B, T, D))[0][:, -1]), labels())

    return [nn.LSTM(D, D, batch_first=not bug), nn.Linear(D, V)], loss


def view_for_transpose(bug):
    def loss(rnn, head):
        x = torch.randn(50, T, D)[7 : 7 + B]
        return F.cross_entropy(head(rnn(x.view(T, B, D) if bug else x.transpose(0, 1))[0][-1]), labels())

    return [nn.GRU(D, D), nn.Linear(D, V)], loss


def softmax_over_the_batch(bug):
    return [nn.Linear(D, V)], lambda head: F.nll_loss(head(drawn(D)).log_softmax(0 if bug else 1), labels())


def mean_over_the_batch(bug):
    def loss(first, head):
        hidden = first(drawn(D))
        return F.cross_entropy(head(hidden - hidden.mean(0 if bug else 1, keepdim=True)), labels())

    return [nn.Linear(D, D), nn.Linear(D, V)], loss


def rows_as_a_sequence(bug):
    batches = iter(DataLoader(TensorDataset(torch.randn(50, D), torch.randint(V, (50,))), B))

    def loss(first, layer, head):
        x, y = next(batches)
        return F.cross_entropy(head(layer(first(x)) if bug else layer(first(x)[:, None])[:, 0]), y)

    return [nn.Linear(D, D), block(), nn.Linear(D, V)], loss


# The check, and the layer and the advice that it must give.
PAIRS = {
    no_mask: (LEAK, "1.self_attn", "causal mask"),
    mask_off_by_one: (LEAK, "1.self_attn", "diagonal"),
    checkpointed: (LEAK, "1.self_attn", "causal mask"),
    bidirectional: (LEAK, "1", "bidirectional"),
    frozen_embedding: (LEAK, "1", "bidirectional"),
    convolution_with_batch_norm: (LEAK, "1.1", "on the left"),
    time_first_with_ignored_prompt: (LEAK, "1.self_attn", "causal mask"),
    unshifted_labels: (LEAK, None, "Shift the labels"),
    selected_by_a_mask: (LEAK, "1.self_attn", "causal mask"),
    one_hot_labels: (LEAK, "1.self_attn", "causal mask"),
    one_hot: (LEAK, "0", "bidirectional"),
    forecast: (LEAK, "0", "on the left"),
    encoder_decoder: (LEAK, "2.self_attn", "causal mask"),
    tagger_with_positions: (MIX, "2.self_attn", "batch_first"),
    language_model_across_examples: (MIX, "1", "batch_first"),
    recurrent_classifier: (MIX, "0", "batch_first"),
    view_for_transpose: (MIX, "0", "transpose"),
    softmax_over_the_batch: (MIX, None, "softmax"),
    mean_over_the_batch: (MIX, None, "mean"),
    rows_as_a_sequence: (MIX, "1.self_attn", "axis of time"),
}


@pytest.mark.parametrize("case", PAIRS, ids=lambda case: case.__name__)
def test_the_bug_is_named_and_its_fix_is_clean(case, tmp_path):
    check, layer, advice = PAIRS[case]
    (finding,) = [each for each in tried(tmp_path / "bug", *case(True)).findings if each.check in (LEAK, MIX)]
    assert (finding.check, finding.layer) == (check, layer) and advice in finding.advice
    assert "test_leaks.py:" in finding.source
    fixed = tried(tmp_path / "fixed", *case(False))
    assert {LEAK, MIX} <= set(fixed.clean), fixed.not_checked


def masked_language_model():
    def loss(embed, layer, head):
        tokens, is_masked = text(T), torch.rand(B, T) < 0.5
        return F.cross_entropy(head(layer(embed(tokens * ~is_masked))).mT, tokens.masked_fill(~is_masked, -100))

    return [nn.Embedding(V, D), block(), nn.Linear(D, V)], loss


def padded_autoencoder():
    def loss(convolution):
        x = drawn(1, T)
        return F.mse_loss(convolution(F.pad(x, (1, 1))), x)

    return [nn.Conv1d(1, 1, 3)], loss


def contrastive():
    def loss(encoder):
        first, second = (F.normalize(encoder(drawn(D))) for _ in range(2))
        return F.cross_entropy(first @ second.T, torch.arange(B))

    return [nn.Sequential(nn.Linear(D, D), nn.BatchNorm1d(D), nn.Linear(D, D))], loss


def batch_norm_by_hand():
    running = torch.zeros(D)

    def loss(first, head):
        hidden = first(drawn(D))
        mean = hidden.mean(0, keepdim=True)
        with torch.no_grad():
            running.lerp_(mean[0], 0.1)
        return F.cross_entropy(head((hidden - mean) / hidden.std(0, keepdim=True)), labels())

    return [nn.Linear(D, D), nn.Linear(D, V)], loss


def time_first_tagger():
    def loss(embed, rnn, head):
        tokens = torch.stack([torch.randint(V, (B,)) for _ in range(T)])
        return F.cross_entropy(head(rnn(embed(tokens))[0]).flatten(0, 1), labels(T).flatten())

    return [nn.Embedding(V, D), nn.LSTM(D, D, bidirectional=True), nn.Linear(2 * D, V)], loss


def one_sentence_at_a_time():
    def loss(embed, rnn, head):
        return F.cross_entropy(head(rnn(embed(text(B)[0])[:, None])[0][:, 0]), labels())

    return [nn.Embedding(V, D), nn.LSTM(D, D), nn.Linear(D, V)], loss


def graph_network():
    def loss(first, head):
        return F.cross_entropy(head(torch.rand(B, B) @ first(drawn(D))), labels())

    return [nn.Linear(D, D), nn.Linear(D, V)], loss


def mixup_of_hidden_states():
    def loss(first, head):
        hidden = first(drawn(D))
        return F.cross_entropy(head(hidden + hidden[torch.arange(B).roll(2)]), labels())

    return [nn.Linear(D, D), nn.Linear(D, V)], loss


def relative_positions_as_many_as_examples():
    def loss(embed, table, head):
        x, places = embed(text(50)[torch.randperm(B), :B]), torch.arange(B)
        weights = (x @ x.mT + table((places - places[:, None]).abs())[..., 0]).softmax(-1)
        return F.cross_entropy(head((weights @ x).mean(1)), labels())

    return [nn.Embedding(V, D), nn.Embedding(B, 1), nn.Linear(D, V)], loss


LOOKALIKES = [
    *(masked_language_model, padded_autoencoder, contrastive, batch_norm_by_hand, time_first_tagger),
    *(one_sentence_at_a_time, graph_network, mixup_of_hidden_states, relative_positions_as_many_as_examples),
]


@pytest.mark.parametrize("case", LOOKALIKES, ids=lambda case: case.__name__)
def test_a_healthy_lookalike_is_no_finding(case, tmp_path):
    run = tried(tmp_path, *case())
    assert LEAK in run.clean and MIX not in [each.check for each in run.findings]
    is_unknown = case in (one_sentence_at_a_time, graph_network, mixup_of_hidden_states)
    assert (MIX in run.not_checked) == is_unknown and "failed" not in run.not_checked.get(MIX, "")
