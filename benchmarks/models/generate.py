"""A transformers model of Llama 3 8B's shapes through `generate`: INT4 but for the head, against stock BF16."""

import statistics
import tempfile
import threading
import time

import torch
import transformers

import pycublaslt as lt
from pycublaslt.transformers import PycublasltConfig, graph_decode, release_graph

from ..report import Report

SHAPES = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
CONFIG = transformers.LlamaConfig(**SHAPES, vocab_size=128256, max_position_embeddings=16384, eos_token_id=None)
PROMPT, FIRST_PROMPTS = 1000, (1, 7, 20, 50, 130, 333, 1000, 2500, 9000)
DENSE_LAYER_BYTES = 2 * 4096 * 14336


class Clock:
    """Notes when each token arrives, either as the tokenizer of transformers' own streamer or as a custom streamer."""

    def __init__(self):
        self.times = []

    def decode(self, tokens):
        self.put(tokens)
        return ""

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def arrivals(model, length, new_tokens, custom_streamer=False, **options):
    """Returns the seconds from the call to each new token."""
    prompt, clock = torch.randint(1000, (1, length), device=model.device), Clock()
    streamer = clock if custom_streamer else transformers.TextIteratorStreamer(clock)
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(prompt, max_new_tokens=new_tokens, do_sample=False, streamer=streamer, **options)
    return [each - start for each in clock.times[1 : new_tokens + 1]]  # the prompt arrives first


def rate(times):
    """Tokens a second, after the first."""
    return (len(times) - 1) / (times[-1] - times[0])


def speed(model, new_tokens, **options):
    """The rate of the later calls, and the seconds that the first one took."""
    runs = [arrivals(model, PROMPT, new_tokens, **options) for _ in range(4)]
    return statistics.median(map(rate, runs[1:])), runs[0][-1]


def recording_ms(model):
    """The time that a call spends on recording its graph: that of a short answer, less its prompt and its steps."""

    def seconds(new_tokens):
        return statistics.median(arrivals(model, 16, new_tokens, custom_generate=graph_decode)[-1] for _ in range(9))

    prompt, short, longer = seconds(1), seconds(5), seconds(45)
    return 1e3 * (short - prompt - (longer - short) / 10)


def used_bytes():
    free, total = torch.cuda.mem_get_info()
    return total - free


def load_ours(folder):
    """With the seconds it takes, and by the driver's count the memory that it ends with and peaks at."""
    before, samples, done, start = used_bytes(), [], threading.Event(), time.perf_counter()

    def watch():
        while not done.wait(0.001):
            samples.append(used_bytes())

    threading.Thread(target=watch, daemon=True).start()
    config = PycublasltConfig(lt.PerGroupInt4(128))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cuda", quantization_config=config)
    done.set()
    return model, time.perf_counter() - start, used_bytes() - before, max(samples) - before


def both_models(report):
    with torch.device("cuda"):
        stock = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
    arrivals(stock, 3, 2)  # torch's own libraries start up once for both
    with tempfile.TemporaryDirectory() as folder:
        stock.save_pretrained(folder)
        torch.cuda.empty_cache()
        ours, seconds, result, peak = load_ours(folder)
    tensors = sum(each.nbytes for each in (*ours.parameters(), *ours.buffers()))
    report.rows += [{"": "Loading: seconds", "ours": seconds}]
    sizes = {"its tensors": tensors, "at the end": result, "at the peak": peak}
    report.rows += [{"": f"Loading: MB {name}", "ours": size // 10**6} for name, size in sizes.items()]
    report.target("peak over the result, in dense layers", (peak - result) / DENSE_LAYER_BYTES, at_most=2)
    return {"ours": ours, "BF16": stock}


def first_tokens(report, models):
    """Each model gets its own length, so that neither finds attention's plan made by the other."""
    ratios = []
    for length in FIRST_PROMPTS:
        row = {name: 1e3 * arrivals(model, length + i, 1)[0] for i, (name, model) in enumerate(models.items())}
        report.rows.append({"": f"First token after {length}: ms", **row})
        ratios.append(row["ours"] / row["BF16"])
    report.target("first token over BF16's, at the worst length", max(ratios), at_most=1.03)


def run():
    report = Report(f"Llama 3 8B's shapes through generate, after a prompt of {PROMPT} tokens")
    models = both_models(report)
    first_tokens(report, models)
    # Stock attention plans anew for each length of the cache, so the first answer is slower than one that repeats it.
    fresh = {name: rate(arrivals(model, PROMPT + 32 * i, 24)) for i, (name, model) in enumerate(models.items())}
    repeated = {name: speed(model, 24)[0] for name, model in models.items()}
    for title, found in (("new lengths", fresh), ("repeated lengths", repeated)):
        report.rows.append({"": f"Plain generate at {title}: tokens a second", **found})
        report.target(f"plain generate at {title} over BF16", found["ours"] / found["BF16"], at_least=1.3)
    captured = {name: speed(model, 200, custom_generate=graph_decode) for name, model in models.items()}
    report.rows.append(
        {
            "": "graph_decode: ms of recording in each call",
            **{name: recording_ms(model) for name, model in models.items()},
        }
    )
    report.target("graph_decode: ms of recording in each call", report.rows[-1]["ours"], at_most=20)
    waiting = {
        name: speed(model, 200, custom_generate=graph_decode, custom_streamer=True)[0] for name, model in models.items()
    }
    report.rows.append({"": "graph_decode with a custom streamer: tokens a second", **waiting})
    release_graph(models.pop("BF16"))
    compiled = {
        "ours": speed(models["ours"], 200, custom_generate=graph_decode, compile_config=transformers.CompileConfig())
    }
    for title, found, goal in (("graph_decode", captured, 250), ("graph_decode, compiled", compiled, 320)):
        for index, unit in enumerate(("tokens a second", "seconds of the first call")):
            report.rows.append({"": f"{title}: {unit}", **{name: each[index] for name, each in found.items()}})
        report.target(f"{title}: tokens a second", found["ours"][0], at_least=goal)
    return report
