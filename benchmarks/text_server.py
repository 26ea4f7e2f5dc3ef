"""Compare llama.cpp's replies with `score_text` on the same model and tokens, and measure the cost of reading them.

Run `python text_server.py PATH/llama-server`. It needs the `gguf` and `openai` packages, and serves on 127.0.0.1 only.
"""

import argparse
import contextlib
import json
import socket
import subprocess
import time
from pathlib import Path

import gguf
import openai
import torch
import transformers
from einops import rearrange
from racing import with_peak
from shared import print_table

import capsa_like
from capsa_like import Generation

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of Australia?",
    "Who wrote Middlemarch?",
    "What is 17 times 23?",
    "Name three birds.",
    "Translate to French: the shop opens early.",
    "Why is the sky blue?",
]


def write_gguf(model, tokenizer, path):
    """Write a Llama with SmolLM's tokenizer as llama.cpp's model file, in float32."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    ids = range(config.vocab_size)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring features, and transformers two halves
            weight = rearrange(weight, "(head half i) d -> (head i half) d", half=2, i=config.head_dim // 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def serving(program, path):
    """Start llama.cpp on a free port with one thread, and give a client for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --alias smollm2 -t 1 -tb 1 -c 1024 -np 2".split()
    server = subprocess.Popen([program, "-m", path, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        http = openai.DefaultHttpxClient(trust_env=False)  # no proxy
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=http)
        client.with_options(max_retries=8).get("/health", cast_to=object)  # waits until the model is loaded
        yield client
    finally:
        server.terminate()
        server.wait()


def agreement(program, folder):
    """Score the server's greedy and sampled answers again with `score_text`, from their token ids."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    path = folder / "smollm2.gguf"
    if not path.exists():
        write_gguf(model, tokenizer, path)
    replies, local = [], []
    with serving(program, path) as client:
        for question in QUESTIONS:
            messages = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            for temperature in (0, 1):
                options = {"logprobs": True, "top_logprobs": 20, "max_tokens": 16, "temperature": temperature}
                reply = client.chat.completions.create(model="smollm2", messages=messages, seed=0, **options)
                ids = [token.id for token in reply.choices[0].logprobs.content]
                replies.append(reply)
                local.append(capsa_like.score_text(model, [ids], **prompt))
    local, rows = capsa_like.cat(local), []
    for count in (1, 5, 20):
        served = Generation.from_logprobs(replies, top_logprobs=count)
        assert served.text() == local.text(tokenizer)
        gap = (served.scores["nll"] / local.scores["nll"] - 1).abs().max()
        share = served.tokens.total.sum() / local.tokens.total.sum()
        row = {"top_logprobs": count, "answers": len(served), "largest gap in nll": f"{gap:.2%}"}
        rows.append(row | {"share of the full entropy": f"{share:.2f}"})
    print_table(rows)


def json_reply(length):
    """Return a reply whose answer is a JSON list of `length` tokens, each with five alternatives."""
    top = [{"token": "0", "bytes": [48], "logprob": -rank} for rank in range(1, 6)]
    texts = ["[", *(f"{number % 1000}," for number in range(length - 2)), "0]"]
    content = [{"token": text, "bytes": list(text.encode()), "logprob": -1.0, "top_logprobs": top} for text in texts]
    choice = {"message": {"content": "".join(texts)}, "logprobs": {"content": content}, "finish_reason": "stop"}
    return {"model": "any", "choices": [choice]}


def cost(lengths):
    by_length = {length: json_reply(length) for length in set(lengths)}
    replies, start = [by_length[length] for length in lengths], time.process_time()
    gen, peak = with_peak(lambda: Generation.from_logprobs(replies), torch.device("cpu"))
    read = time.process_time()
    gen.fields()
    seconds = {"from_logprobs, s": f"{read - start:.1f}", "fields, s": f"{time.process_time() - read:.1f}"}
    sizes = {"tokens": f"{sum(lengths):,}", "answers": f"{len(lengths):,}", "longest": f"{max(lengths):,}"}
    return sizes | seconds | {"from_logprobs, MiB": f"{peak:.0f}"}


def growth():
    cases = [[100] * 1000, [100] * 10_000, [10**5], [10**6], [100] * 900 + [10**4]]
    print_table([cost(lengths) for lengths in cases])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path, help="the path of llama-server")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for the model file, of 540 MB")
    parser.add_argument("--only", choices=["agreement", "growth"], nargs="+", default=["agreement", "growth"])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if "agreement" in arguments.only:
        agreement(arguments.server, arguments.out)
    if "growth" in arguments.only:
        growth()
