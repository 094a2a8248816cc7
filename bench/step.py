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
from bench.workload import GROUP, Job, jobs, now
from grpo import GRPOFlags, Learner, Progress, set_loss_weights
from reply import Policy, Turn
from sampler import Sample, Sampling
from sparring.system.chat import Chat
from sparring.system.errors import UserError, one_line_errors

KL, LR = 0.04, 1e-5
REWARDS = [float(index) for index in range(GROUP)]


@contextmanager
def our_side(args: argparse.Namespace, folder: Path) -> Iterator[Worker]:
    context = 2 * args.longest
    sampler = workload.our_sampler(args, folder, args.rows, context)
    model = sampler.model
    sampler.recompute = args.recompute == "both"
    learner = Learner(Policy(sampler, Chat(folder), "policy", Sampling()), GRPOFlags(kl=KL, lr=LR))

    def step(work: Sequence[Job]) -> Figures:
        start = now(model.device)
        completions = workload.generate(sampler, work)
        sampling_seconds = now(model.device) - start
        turns = []
        advantages = group_relative(REWARDS) * (len(work) // GROUP)
        for (prompt, _), new, advantage in zip(work, completions, advantages, strict=True):
            samples = list(map(Sample, range(len(prompt), context), new.ids, new.logprobs))
            turns.append(Turn(tuple(prompt), new.ids, samples, advantage=advantage))
        set_loss_weights(turns)
        assert learner.update(turns, Progress(1, 1))["grad_norm"] > 0
        written = sum(len(turn.samples) for turn in turns)
        return {"reply_tokens": written, "sampling_seconds": sampling_seconds}

    yield step


def trl_step(args: argparse.Namespace, folder: Path, model: Any, work: Sequence[Job]) -> Figures:
    from datasets import Dataset
    from transformers import AutoTokenizer, PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    device, dtype = workload.hardware(args)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    generate = model.generate
    starts, written = [], []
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
            fp16=dtype == torch.float16,
            use_cpu=device.type == "cpu",
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = Dataset.from_list(prompts)
        trainer = GRPOTrainer(model, reward, config, data, processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    model.generate = generate
    if "ref" in model.peft_config:  # the trainer's copy of the adapter, which the next makes anew
        model.delete_adapter("ref")
    return {"seconds": now(device) - starts[-1], "reply_tokens": written[-1]}  # less its set-up


@contextmanager
def trl(args: argparse.Namespace, folder: Path) -> Iterator[Worker]:
    yield partial(trl_step, args, folder, workload.peer_model(args, folder, True))


def main(argv: Sequence[str] | None = None) -> None:
    parser = workload.parser(__doc__)
    workload.add_sizes(parser, rows=(16, 32, "replies a step"), longest=(96, 256, "reply's tokens"))
    who = ("neither", "trl", "both")
    meaning = "who has gradient checkpointing [neither]"
    parser.add_argument("--recompute", choices=who, default="neither", help=meaning)
    meaning = "whole is our own step with every trick, to race against --without [trl]"
    parser.add_argument("--peer", choices=("trl", "whole"), default="trl", help=meaning)
    args = workload.parse(parser, argv)
    if args.rows % GROUP:
        raise UserError(f"--rows must be a multiple of {GROUP}, the size of a group.")
    sides: dict[str, Side] = {"ours": our_side}
    if args.peer == "whole":
        sides["whole"] = partial(workload.with_every_trick, our_side)
    elif find_spec("trl"):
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
        results |= race.medians(theirs, f"{args.peer}/") | race.ratios(theirs, own)
    workload.report(results, args.json)


if __name__ == "__main__":
    with one_line_errors():
        main()
