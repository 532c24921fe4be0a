import json

import numpy as np
import pytest
import tokenizers
import torch
from torch.nn import functional as F

import cpc
from cpc.data.cache.builder import cache_items
from cpc.data.corpus.discovery import find_corpus
from cpc_plugins.text import vocabulary
from cpc_plugins.text.convolution import ConvolutionSettings
from cpc_plugins.text.synthetic import write_corpus
from cpc_plugins.text.transformers import TransformerSettings
from support import read_rows

SMALL = {"encoder.width": 32, "context.width": 32, "training.warmup_steps": 5}
TEXTS = ["Café bal dem, =sir. Kol mun!", "今天天气很好。我们去公园散步\uff0c然后一起回家吃晚饭。"]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("documents"), documents=6).data


@pytest.fixture(scope="module")
def model(documents, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    return cpc.load(cpc.train("text", documents, run, steps=60, settings=SMALL).folder)


def test_training_improves_topic_probe(model, documents):
    accuracy = cpc.probe(model, documents, "folders", pool="none").accuracy
    assert accuracy["trained"].value > accuracy["untrained"].value + 0.1
    assert len(cpc.report(model).read_text()) < 1_000_000


def test_resumed_run_learns_same_vocabulary(documents, tmp_path):
    cpc.train("text", documents, tmp_path / "a", steps=4, settings=SMALL)
    models = [cpc.train("text", documents, tmp_path / n, steps=8, settings=SMALL) for n in "ab"]
    assert models[0].digest() == models[1].digest()


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.csv", f'label,text\nx,"{TEXTS[0]}"\ny,{TEXTS[1]}\n', "utf-8"),
        ("a.CSV", f"Posts\r\n\r\nPath;Text\r\nx;{TEXTS[0]}\r\n;\r\ny;{TEXTS[1]}", "utf-8-sig"),
        ("a.tsv", f"TEXT\n{TEXTS[0].replace(',', ' ,')}\n{TEXTS[1]}", "utf-16"),
        ("a.jsonl", "\n\n".join(json.dumps({"n": 1, "text": text}) for text in TEXTS), "utf-8"),
    ],
)
def test_table_rows_equal_in_memory_text(model, tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    cpc.extract(model, tmp_path / name, tmp_path / "out")
    expected = np.concatenate([model.encode(cpc.Text(text)).values for text in TEXTS])
    np.testing.assert_allclose(np.load(tmp_path / "out/pooled.npy"), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("index", "encoding"), [(2, "utf-8"), (0, "cp1252"), (1, "gb18030"), (1, "utf-16")]
)
def test_document_in_each_encoding_equals_in_memory_text(model, tmp_path, index, encoding):
    text = [*TEXTS, "Nuno \U0001f469\u200d\U0001f4bb \u2705 left the café."][index]
    (tmp_path / "a.txt").write_text(text, encoding)
    with cpc.use_data_options(encoding=None if encoding.startswith("utf") else encoding):
        actual = model.encode(tmp_path / "a.txt", pool="none").values
    assert np.array_equal(actual, model.encode(cpc.Text(text), pool="none").values)


def test_extract_names_unreadable_items(model, tmp_path):
    files = {"a.csv": "text,n\nOne,1\n,2", "b.csv": "n\n1", "c.jsonl": '"a"\n{', "d.txt": " \n"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    reasons = [
        row["skipped"] for row in read_rows(cpc.extract(model, tmp_path, tmp_path / "o").index)
    ]
    assert reasons == [
        "",
        "it has no text",
        "needs a header with a column named text",
        "line 2 is not JSON",
        "it has no text",
    ]


def test_long_sentence_continues_in_further_rows():
    tokenizer_json = vocabulary.train_tokenizer(["a b"], 300)
    whole, pieces = (
        vocabulary.encode_sentences([TEXTS[1]], tokenizer_json, width) for width in (200, 8)
    )
    assert len(whole) == 1 < len(pieces)
    assert np.array_equal(whole[whole > 0], pieces[pieces > 0])


@pytest.fixture
def rows():
    lengths = torch.randint(9, (5, 9, 1))
    return torch.randint(1, 20, (5, 9, 8)).float() * (torch.arange(8) < lengths)


def test_convolution_encoder_matches_conv1d(rows):
    encoder = ConvolutionSettings(vocabulary_size=20, width=6, embedding=4).build(8)
    weight = encoder.filters.weight.view(6, 3, 4).mT
    for actual, row in zip(encoder(rows).flatten(0, 1), rows.flatten(0, 1), strict=True):
        if row.any():
            x = F.conv1d(
                encoder.embedding(row[row > 0].long()).T, weight, encoder.filters.bias, 1, 1
            )
            torch.testing.assert_close(actual, encoder.norm(x.relu().mean(1)), atol=1e-4, rtol=0)


def test_batched_transformer_matches_single_sentences(rows):
    encoder = TransformerSettings(vocabulary_size=20, width=8, layers=1).build(8)
    for actual, row in zip(encoder(rows).flatten(0, 1), rows.flatten(0, 1), strict=True):
        if row.any():
            tokens = row[row > 0].long()[None] - 1
            torch.testing.assert_close(actual, encoder(tokens[None] + 1.0)[0, 0])


@pytest.mark.skipif(not hasattr(tokenizers, "trainers"), reason="tokenizers 1.x has no trainer")
def test_train_tokenizer_matches_library_trainer(documents):
    texts = [path.read_text() for path in documents.rglob("*.txt")] + TEXTS + ["aaaaa abab aaa"]
    reference = tokenizers.Tokenizer.from_str(vocabulary.train_tokenizer([], 256))
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet)
    reference.train_from_iterator(texts, trainer)
    assert vocabulary.train_tokenizer(texts, 600) == reference.to_str()


def test_tokenizer_prefixes_each_word_and_punctuation_mark_with_space():
    tokenizer_json = vocabulary.train_tokenizer([], 256)
    tokens = list(json.loads(tokenizer_json)["model"]["vocab"])
    (row,) = vocabulary.encode_sentences(["Hi,  you?!"], tokenizer_json, 16).astype(int)
    assert "".join(tokens[index - 1] for index in row if index) == "ĠhiĠ,ĠyouĠ?Ġ!"


def test_cache_key_includes_encoding(model, tmp_path):
    (tmp_path / "a.txt").write_text("кошка спит", "cp1251")
    paths = set()
    for encoding in "cp1251", "cp1252":
        with cpc.use_data_options(encoding=encoding):
            items = find_corpus(tmp_path, model.config.input).items
        paths.add(cache_items(items, model.config.input)[0][0].source.path)
    assert len(paths) == 2
