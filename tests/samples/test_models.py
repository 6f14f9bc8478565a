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


def test_the_classes_are_those_of_pytorch(printed, tmp_path):
    import torch
    from PIL import Image
    from transformers import AutoModelForImageClassification

    from samples import classify

    Image.fromarray((np.indices((300, 400)) // 40).sum(0) % 2 == 0).save(path := tmp_path / "board.png")
    model = AutoModelForImageClassification.from_pretrained(classify.MODEL)
    with torch.no_grad():
        best = model(classify.pixels(Image.open(path))).logits[0].topk(5).indices.tolist()
    *classes, speed = printed(classify, path, "--device", "swiftshader").splitlines()
    assert [line.split(maxsplit=1)[1] for line in classes] == [model.config.id2label[number] for number in best]
    assert "ms an image" in speed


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
