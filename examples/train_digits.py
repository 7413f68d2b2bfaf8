"""Trains a small MLP on scikit-learn's handwritten digits in four precisions. Needs the `examples` extra."""

import sys
import time

import numpy as np
from common import ON_GPU, announce_device, to_device
from sklearn.datasets import load_digits

import pycublaslt as lt

if ON_GPU:
    import cupy as xp
else:
    xp = np

EPOCHS, BATCH, HIDDEN, LEARNING_RATE = 20, 100, 128, 0.3
ACTIVATION_TYPES = {"fp32": "fp32", "bf16": "bf16", "fp16": "fp16", "fp8": "bf16"}


def make_layer(generator, n, k, **options):
    """The parameters stay in float32 whatever the precision."""
    return lt.Linear(to_device(generator.normal(0, k**-0.5, (n, k)), "fp32"), xp.zeros(n, "float32"), **options)


def loss_gradient(logits, one_hot):
    """Of the mean cross-entropy."""
    odds = xp.exp(logits - logits.max(axis=1, keepdims=True))
    return (odds / odds.sum(axis=1, keepdims=True) - one_hot) / len(logits)


def train(precision, images, labels):
    generator, amp = np.random.default_rng(0), lt.AMPConfig(precision)
    up = make_layer(generator, HIDDEN, 64, activation="gelu", precision=amp)
    model = lt.MLP(up, make_layer(generator, 10, HIDDEN, precision=amp))
    # Far too high, so that the first steps overflow and are skipped.
    scaler = lt.LossScaler(2.0**26) if amp.use_loss_scaling() else None
    x, one_hot = to_device(images, ACTIVATION_TYPES[precision]), to_device(np.eye(10)[labels], "fp32")
    skipped = 0
    for start in list(range(0, len(x), BATCH)) * EPOCHS:
        logits, saved = model.forward_train(x[start : start + BATCH], out_dtype="fp32")
        dy = loss_gradient(logits, one_hot[start : start + BATCH])
        grads = model.backward(scaler.scaled(dy) if scaler else dy, saved, needs=("up", "down"))

        def descend(grads=grads):
            for layer, grad in ((model.up, grads.up), (model.down, grads.down)):
                layer.weight[...] -= LEARNING_RATE * grad.weight
                layer.bias[...] -= LEARNING_RATE * grad.bias

        if scaler:
            skipped += not scaler.step(grads, descend)
        else:
            descend()
    return model, skipped


def main():
    announce_device()
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels, split = images[order] / 8 - 1, labels[order], 1250
    accuracies = {}
    for precision, dtype in ACTIVATION_TYPES.items():
        start = time.perf_counter()
        model, skipped = train(precision, images[:split], labels[:split])
        guesses = model(to_device(images[split:], dtype), out_dtype="fp32").argmax(axis=1).tolist()
        accuracies[precision] = 100 * np.mean(guesses == labels[split:])
        seconds = time.perf_counter() - start
        print(f"{precision}: {accuracies[precision]:.1f}% of held-out digits, {skipped} steps skipped, {seconds:.1f} s")
    if any(abs(accuracy - accuracies["fp32"]) > 1 for accuracy in accuracies.values()):
        sys.exit("a precision ended more than one point from float32")


if __name__ == "__main__":
    main()
