"""llama.cpp's batched server as a peer, with a slot for each of our rows.

Its weights and its cache have our dtype. It computes no adapter, as if ours had been merged in.
"""

import argparse
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import torch
from safetensors.torch import load_file

from bench import workload
from bench.race import Worker
from bench.workload import Job
from sparring.loading.weights import read_config
from sparring.system.errors import UserError
from sparring.system.files import read_json


def write_gguf(folder: Path, dtype: torch.dtype) -> Path:
    """The same weights, with a vocabulary of numbered words.

    A Llama's q and k are not reordered for llama.cpp's RoPE, as that changes no timing.
    """
    import gguf

    c = read_config(folder)
    family = read_json(folder / "config.json")["model_type"]
    writer = gguf.GGUFWriter(folder / "model.gguf", family)
    writer.add_context_length(c.max_positions)
    writer.add_embedding_length(c.hidden)
    writer.add_feed_forward_length(c.mlp)
    writer.add_block_count(c.layers)
    writer.add_head_count(c.heads)
    writer.add_head_count_kv(c.kv_heads)
    writer.add_key_length(c.head_dim)
    writer.add_value_length(c.head_dim)
    writer.add_layer_norm_rms_eps(c.norm_eps)
    writer.add_rope_freq_base(c.rope_theta)
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(128))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(words + [f"w{index}" for index in range(len(words), c.vocab)])

    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[family]
    names = gguf.get_tensor_name_map(architecture, c.layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if dtype == torch.bfloat16 and weight.dim() > 1:
            bf16 = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(name, weight.view(torch.uint8).numpy(), raw_dtype=bf16)
        else:
            writer.add_tensor(name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


@contextmanager
def server(args: argparse.Namespace, folder: Path) -> Iterator[Worker]:
    device, dtype = workload.hardware(args)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    settings = {
        "model": write_gguf(folder, dtype),
        "port": port,
        "threads": torch.get_num_threads(),
        "threads-http": args.rows + 4,
        "parallel": args.rows,
        "ctx-size": args.rows * 2 * args.longest,
        "gpu-layers": 999 if device.type == "cuda" else 0,
        "cache-ram": 0,
        "cache-type-k": "bf16" if dtype == torch.bfloat16 else "f32",
        "cache-type-v": "bf16" if dtype == torch.bfloat16 else "f32",
    }
    command = ["llama-server"]
    for name, value in settings.items():
        command += [f"--{name}", str(value)]
    command.append("--kv-unified")  # or a batch is split wherever a slot between two is idle
    opener = build_opener(ProxyHandler({}))

    def complete(job: Job) -> int:
        asked = {"prompt": job[0], "n_predict": job[1], "ignore_eos": True}
        body = json.dumps(asked | {"samplers": ["temperature"], "temperature": 1.0}).encode()
        with opener.open(Request(f"http://127.0.0.1:{port}/completion", body)) as response:
            reply: dict[str, Any] = json.load(response)
        return reply["tokens_predicted"]

    def write(work: Sequence[Job]) -> None:
        with ThreadPoolExecutor(args.rows) as clients:
            assert list(clients.map(complete, work)) == [length for _, length in work]

    log = folder / "llama.log"
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):  # until it has loaded
                    write([([300], 4)] * args.rows)
                    break
                time.sleep(0.2)
            else:
                raise UserError(f"llama-server stopped: {log.read_text()[-300:]}")
            yield write
        finally:
            process.terminate()
