"""The samples on published weights, against the same models in other frameworks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import irflow

pytestmark = pytest.mark.slow


def test_embeddings_match_onnxruntime():
    import onnxruntime
    from huggingface_hub import hf_hub_download

    from samples import search

    embed = search.Embedder(irflow.Device("swiftshader", "kompute"))
    ids, mask = (array.astype(np.int64) for array in embed.tokens(search.SENTENCES))
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    [states] = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
    totals = (states * mask[..., None]).sum(1)
    assert_allclose(embed(search.SENTENCES), totals / np.linalg.norm(totals, axis=1, keepdims=True), atol=1e-3)


def test_greedy_tokens_match_transformers():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from samples import generate

    question, tokenizer = "Why is the sky blue?", AutoTokenizer.from_pretrained(generate.MODEL)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    assert chat == generate.CHAT.format(question)
    prompt = tokenizer.encode(chat)
    model = AutoModelForCausalLM.from_pretrained(generate.MODEL, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[0, len(prompt) :].tolist()
    assert list(generate.generate(irflow.Device("swiftshader"), prompt, 32)) == expected
