"""A whole GRPO step against TRL's GRPOTrainer: sample, score under the reference, backward, update.

Both sides get the same weights, LoRA, prompts and reply lengths, a KL term, and rewards that leave
no group flat. Neither recomputes layers, as neither needs to, unless a flag says so.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from advantage import group_relative
from bench import race, workload
from bench.race import Figures, Side, Worker
from bench.workload import GROUP, LONGEST, ROWS, Job, jobs, now
from decode import Sampling
from flags import Flags
from grpo import Learner, set_loss_weights
from machinery.errors import UserError, one_line_errors
from machinery.hardware import GIB, peak_memory
from reply import Sample, Turn
from sampler import Request, Sampler
from training.memory import ENOUGH

KL, LR = 0.04, 1e-5
REWARDS = [float(index) for index in range(GROUP)]


@contextmanager
def our_side(args: argparse.Namespace, folder: Path) -> Iterator[Worker]:
    model, context = workload.our_model(args, folder), 2 * args.longest
    _, tokens = ENOUGH[model.device.type]
    sampler = Sampler(model, args.rows, context, tokens)
    flags = Flags(kl=KL, lr=LR, temperature=1.0, micro_batch_tokens=tokens)
    flags.checkpointing = args.recompute == "both"
    learner = Learner(model, "policy", flags)

    def step(work: Sequence[Job]) -> Figures:
        start = now(model.device)
        requests = [Request(ids, length, seed=index) for index, (ids, length) in enumerate(work)]
        completions = sampler.complete(requests, "policy", Sampling())
        sampling_seconds, turns = now(model.device) - start, []
        advantages = group_relative(REWARDS) * (len(work) // GROUP)
        for (prompt, _), new, advantage in zip(work, completions, advantages, strict=True):
            samples = list(map(Sample, range(len(prompt), context), new.ids, new.logprobs))
            turns.append(Turn(tuple(prompt), new.ids, samples, advantage=advantage))
        set_loss_weights(turns)
        assert learner.update(turns, 1)["grad_norm"] > 0
        written = sum(len(turn.samples) for turn in turns)
        return {"reply_tokens": written, "sampling_seconds": sampling_seconds}

    yield step


def trl_step(args: argparse.Namespace, folder: Path, model: Any, work: Sequence[Job]) -> Figures:
    from datasets import Dataset
    from transformers import AutoTokenizer, PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    device, dtype = workload.hardware(args)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    generate, starts, written = model.generate, [], []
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
        return REWARDS * (len(work) // GROUP)

    model.generate = generate_to_length
    prompts = [{"prompt": tokenizer.decode(prompt)} for prompt, _ in work[::GROUP]]
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            max_steps=1,
            num_generations=GROUP,
            per_device_train_batch_size=GROUP,
            gradient_accumulation_steps=len(work) // GROUP,
            max_completion_length=args.longest,
            beta=KL,
            learning_rate=LR,
            gradient_checkpointing=args.recompute != "neither",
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
    model.generate = generate
    if "ref" in model.peft_config:  # the trainer's copy of the adapter, which the next makes anew
        model.delete_adapter("ref")
    return {"seconds": now(device) - starts[-1], "reply_tokens": written[-1]}  # less its set-up


@contextmanager
def trl(args: argparse.Namespace, folder: Path) -> Iterator[Worker]:
    yield partial(
        trl_step, args, folder, workload.peer_model(folder, *workload.hardware(args), True)
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = workload.parser(__doc__)
    workload.add_sizes(
        parser, rows=(16, 32, "replies in a step"), longest=(96, 256, "tokens in the longest reply")
    )
    parser.add_argument(
        "--recompute",
        choices=("neither", "trl", "both"),
        default="neither",
        help="who has gradient checkpointing; trl is what each does by default",
    )
    args = workload.parse(parser, argv)
    if args.rows % GROUP:
        raise UserError(f"--rows must be a multiple of {GROUP}, the size of a group.")
    sides: dict[str, Side] = {"ours": our_side}
    if find_spec("trl"):
        sides["TRL"] = trl
    else:
        print("TRL is not installed, so only our step is timed.")
    with workload.model_folder(args) as folder, race.started(sides, args, folder) as run:
        print("Untimed, to record graphs, pack weights and pick kernels:")
        run([jobs(args.rows, GROUP, -1, args.longest if args.device != "cpu" else 16)])
        print("Timed:")
        seeds = range(args.seed, args.seed + args.rounds)
        own, *others = run([jobs(args.rows, GROUP, seed, args.longest) for seed in seeds])
    results = race.medians(own)
    for theirs in others:
        assert [x["reply_tokens"] for x in theirs] == [x["reply_tokens"] for x in own]
        results |= race.medians(theirs, "trl/") | race.ratios(theirs, own)
    workload.report(results, args.json)


# Names from the first release, which timed one step of each side at one size.


def steps(device: torch.device) -> int:
    return 2 if device.type == "cuda" else 1


def outcome(seconds: float, tokens: int, device: torch.device) -> Figures:
    return {"seconds": seconds, "reply_tokens": tokens, "peak_gib": peak_memory(device) / GIB}


def one_step(side: Side, args: argparse.Namespace, folder: Path) -> Figures:
    args = argparse.Namespace(
        **vars(args) | {"rows": ROWS, "longest": LONGEST, "recompute": "both"}
    )
    device = workload.hardware(args)[0]
    with side(args, folder) as step:
        for _ in range(steps(device)):
            start, figures = now(device), step(jobs(ROWS, GROUP, args.seed)) or {}
    return outcome(now(device) - start, int(figures["reply_tokens"]), device) | figures


ours, theirs = partial(one_step, our_side), partial(one_step, trl)

if __name__ == "__main__":
    with one_line_errors():
        main()
