"""Fine-tunes a causal language model with transformers' Trainer, on the topics of Python's own manual.

python examples/trainer.py HuggingFaceTB/SmolLM2-135M-Instruct --steps 100
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import pycublaslt.torch as ltt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--precision", choices=["fp8"], help="by default, BF16 on a GPU and float32 on the CPU")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4, help="a step accumulates two such batches")
    parser.add_argument("--length", type=int, default=512, help="the tokens in a sequence")
    parser.add_argument("--stock", action="store_true", help="train without pycublaslt, to compare")
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    if not arguments.stock:
        ltt.fuse(ltt.convert(model, precision=arguments.precision))

    tokens = AutoTokenizer.from_pretrained(arguments.model)(" ".join(topics.values()), verbose=False)["input_ids"]
    sequences = torch.tensor(tokens).split(arguments.length)[:-1]
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.batch,
            gradient_accumulation_steps=2,
            bf16=torch.cuda.is_available(),
            logging_steps=10,
            save_strategy="no",
        )
        result = Trainer(model, settings, train_dataset=[{"input_ids": s, "labels": s} for s in sequences]).train()
    print(f"mean loss {result.training_loss:.4f}, {result.metrics['train_runtime']:.1f} s")


if __name__ == "__main__":
    main()
