"""A whole GRPO step against TRL's GRPOTrainer: sample, score under the reference, backward, update.

Both sides get the same weights, LoRA, prompts and reply lengths, a KL term, gradient checkpointing,
and rewards that leave no group flat. Each runs in a process of its own, so that peak memory is its
own.
"""

import argparse
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from advantage import group_relative
from bench import workload
from bench.workload import ALPHA, CONTEXT, GROUP, RANK, ROWS, jobs, now
from decode import Sampling
from flags import Flags
from grpo import Learner, set_loss_weights
from machinery.errors import one_line_errors
from machinery.hardware import peak_memory
from reply import Sample, Turn
from sampler import Request, Sampler
from training.memory import ENOUGH
from training.weights import load_adapter, load_model

KL, LR = 0.04, 1e-5
REWARDS = [float(index % GROUP) for index in range(ROWS)]


def steps(device: torch.device) -> int:
    """The last is timed. A GPU's first step records graphs and picks kernels."""
    return 2 if device.type == "cuda" else 1


def outcome(seconds: float, tokens: int, device: torch.device) -> dict[str, float]:
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else peak_memory(device)
    return {"seconds": seconds, "reply_tokens": tokens, "peak_gib": peak / 2**30}


def ours(args: argparse.Namespace, folder: Path) -> dict[str, float]:
    device, dtype = workload.hardware(args)
    model, work = load_model(folder, device, dtype, RANK, ALPHA), jobs(ROWS, GROUP, args.seed)
    load_adapter(model, "policy", folder / "adapter")
    workload.as_in_training(model)
    _, tokens = ENOUGH[device.type]
    sampler = Sampler(model, ROWS, CONTEXT, tokens)
    learner = Learner(
        model, "policy", Flags(kl=KL, lr=LR, temperature=1.0, micro_batch_tokens=tokens)
    )
    for step in range(1, steps(device) + 1):
        start = now(device)
        requests = [
            Request(prompt, length, seed=index) for index, (prompt, length) in enumerate(work)
        ]
        advantages = [
            a
            for first in range(0, ROWS, GROUP)
            for a in group_relative(REWARDS[first : first + GROUP])
        ]
        turns = []
        for (prompt, _), new, a in zip(
            work, sampler.complete(requests, "policy", Sampling()), advantages, strict=True
        ):
            samples = list(map(Sample, range(len(prompt), CONTEXT), new.ids, new.logprobs))
            turns.append(Turn(tuple(prompt), new.ids, samples, advantage=a))
        set_loss_weights(turns)
        assert learner.update(turns, step)["grad_norm"] > 0
    return outcome(now(device) - start, sum(len(turn.samples) for turn in turns), device)


def theirs(args: argparse.Namespace, folder: Path) -> dict[str, float]:
    from datasets import Dataset
    from transformers import AutoTokenizer, PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    device, dtype = workload.hardware(args)
    model, tokenizer = (
        workload.peer_model(folder, device, dtype, trainable=True),
        AutoTokenizer.from_pretrained(folder),
    )
    work, generate, starts, written = jobs(ROWS, GROUP, args.seed), model.generate, [], []
    lengths = torch.tensor([length for _, length in work], device=device)

    def generate_to_length(**inputs: Any) -> Any:
        def end_on_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            last = lengths == ids.shape[1] - inputs["input_ids"].shape[1] + 1
            scores[:, tokenizer.eos_token_id] = torch.where(last, 1e4, -1e4)
            return scores

        assert inputs["attention_mask"].sum(dim=1).tolist() == [len(prompt) for prompt, _ in work]
        starts.append(now(device))
        return generate(**inputs, logits_processor=[end_on_time])

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        written.append(sum(map(len, completion_ids)))
        return REWARDS

    model.generate = generate_to_length
    prompts = [{"prompt": tokenizer.decode(prompt)} for prompt, _ in work[::GROUP]]
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            max_steps=steps(device),
            num_generations=GROUP,
            per_device_train_batch_size=GROUP,
            gradient_accumulation_steps=ROWS // GROUP,
            max_completion_length=256,
            beta=KL,
            learning_rate=LR,
            gradient_checkpointing=True,
            bf16=dtype == torch.bfloat16,
            use_cpu=device.type == "cpu",
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model, reward, config, Dataset.from_list(prompts), processing_class=tokenizer
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        return outcome(now(device) - starts[-1], written[-1], device)


def main(argv: Sequence[str] | None = None) -> None:
    args = workload.parser(__doc__).parse_args(argv)
    results: dict[str, float] = {}
    with workload.model_folder(args) as folder:
        for prefix, side in [("", ours)] + [("trl/", theirs)] * bool(find_spec("trl")):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                results |= {
                    prefix + name: x
                    for name, x in process.submit(side, args, folder).result().items()
                }
    if "trl/seconds" in results:
        assert results["trl/reply_tokens"] == results["reply_tokens"]
        results["ratio"] = results["trl/seconds"] / results["seconds"]
    else:
        print("TRL is not installed, so only our step was timed.")
    workload.report(results, args.json)


if __name__ == "__main__":
    with one_line_errors():
        main()
