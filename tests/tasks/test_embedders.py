"""Embedders and rerankers, from raw text, beside sentence-transformers."""

import json
import subprocess
import sys

import numpy as np
import pandas
import pytest
from answers import assert_same
from saved_models import LARGE, save_embedder
from scipy import stats
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sklearn import metrics

import blockwright as bw
from blockwright.formats.beir import read_search_set
from blockwright.tasks.retrieval import find_candidates
from blockwright.workflows.demo import read_sentences

TEXTS = read_sentences("calibration.txt")[:40]
PROMPTS = {"query": "the story ", "document": "a film "}


@pytest.fixture(scope="module")
def folder(tiny_model):
    return save_embedder(tiny_model("BertModel", **LARGE), include_prompt=False, prompts=PROMPTS)


@pytest.fixture(scope="module")
def file(folder, export):
    return export(folder)


@pytest.fixture(scope="module")
def source(folder):
    return SentenceTransformer(str(folder), device="cpu")


@pytest.fixture(scope="module")
def reranker(tiny_model, export):
    return export(tiny_model("BertForSequenceClassification", num_labels=1, **LARGE))


@pytest.fixture
def search_set(tmp_path):
    documents = [{"_id": i, "title": "the end", "text": text} for i, text in enumerate(TEXTS)]
    queries = [{"_id": f"q{i}", "text": " ".join(TEXTS[i].split()[:5])} for i in range(12)]
    (tmp_path / "qrels").mkdir()
    for name, records in ("corpus", documents), ("queries", queries):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    rows = [f"q{i}\t{i + step}\t1" for i in range(9) for step in (0, 7)]
    (tmp_path / "qrels/test.tsv").write_text("\r\n".join(["query-id\tcorpus-id\tscore", *rows]))
    return tmp_path


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("encode", {}),
        ("encode", {"prompt_name": "query", "truncate_dim": 5}),
        ("encode", {"prompt": "it is the ", "truncate_dim": 9, "normalize_embeddings": True}),
        ("encode_query", {}),
        ("encode_document", {"batch_size": 3}),
        ("encode_document", {"prompt": "it "}),
    ],
)
def test_vectors_are_the_sources(file, source, method, options):
    for texts in TEXTS, TEXTS[0]:
        ours, theirs = (getattr(m, method)(texts, **options) for m in (bw.pipeline(file), source))
        np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)


@pytest.mark.parametrize("function", ["cosine", "dot", "euclidean", "manhattan"])
def test_similarity_is_the_saved_function(file, source, function, monkeypatch):
    embedder = bw.pipeline(bw.runtime.load(file)._with_notes(similarity=function))
    monkeypatch.setattr(source, "similarity_fn_name", function)
    a, b = embedder.encode(TEXTS[:4]), embedder.encode(TEXTS[4:8])
    for name in "similarity", "similarity_pairwise":
        np.testing.assert_allclose(getattr(embedder, name)(a, b), getattr(source, name)(a, b), 1e-4)


def test_mistakes_are_named(file, fail):
    embedder = bw.pipeline(file)
    assert embedder.encode([]).shape == (0, 32) == (0, embedder.get_sentence_embedding_dimension())
    with pytest.raises(TypeError, match="number 2 is None"):
        embedder.encode(["a", None])
    with pytest.raises(ValueError, match="no prompt called 'title'"):
        embedder.encode("a", prompt_name="title")
    assert "--top-k does not apply" in fail("run", file, "--text", "a", "--top-k", 2)
    assert "nothing here would use" in fail("run", file, "--text", "a", "--prompt", "qeury=q: ")
    assert embedder.encode("a", device="cpu", convert_to_tensor=False).shape == (32,)
    with pytest.raises(ValueError, match="convert_to_tensor cannot be True"):
        embedder.encode("a", convert_to_tensor=True)
    with pytest.raises(TypeError, match="data frame"):
        embedder.encode(pandas.DataFrame({"text": ["a"]}))
    with pytest.raises(FileNotFoundError, match="blockwright export org/name"):
        bw.pipeline("org/name")


def test_it_imports_no_pytorch(file):
    code = f"import sys, blockwright as bw; bw.pipeline({str(file)!r}).encode('a'); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


def test_run_takes_a_prompt_and_a_length(file, source, succeed):
    out = succeed("run", file, "--text", TEXTS[0], "--prompt", "it is ", "--truncate-dim", 4)
    assert_same(json.loads(out), source.encode(TEXTS[0], prompt="it is ")[:4].tolist())


def test_export_stores_prompts_that_the_model_lacks(tiny_model, export):
    folder = save_embedder(tiny_model("BertModel", **LARGE), include_prompt=False)
    with pytest.raises(ValueError, match="export it again with --prompt"):
        bw.pipeline(export(folder)).encode("a", prompt="it ")
    ours = bw.pipeline(export(folder, prompts=["query=it is ", "the "]))
    theirs = SentenceTransformer(str(folder), device="cpu")
    for found, prompt in (ours.encode_query(TEXTS), "it is "), (ours.encode(TEXTS), "the "):
        np.testing.assert_allclose(found, theirs.encode(TEXTS, prompt=prompt), atol=1e-4)


def test_a_reranker_is_a_cross_encoder(reranker):
    ours, theirs = bw.pipeline(reranker), CrossEncoder(str(reranker.parent), device="cpu")
    pairs = list(zip(TEXTS[:20], TEXTS[20:], strict=True))
    for given in pairs, pairs[0]:
        np.testing.assert_allclose(
            ours.predict(given), theirs.predict(given), atol=1e-4, strict=True
        )
    options = {"top_k": 3, "return_documents": True}
    assert_same(ours.rank("a film", TEXTS, **options), theirs.rank("a film", TEXTS, **options))
    assert ours.rank("a film", []) == []


def test_scored_pairs_give_spearmans_correlation(file, source, succeed, tmp_path):
    scores = np.arange(20) % 6
    rows = map("{}\t{}\t{}".format, TEXTS[:20], TEXTS[20:], scores)
    (data := tmp_path / "sts.tsv").write_text("\n".join(["sentence1\tsentence2\tscore", *rows]))
    cosines = source.similarity_pairwise(source.encode(TEXTS[:20]), source.encode(TEXTS[20:]))
    result = json.loads(succeed("evaluate", file, "--data", data, "--against", file, "--json"))
    spearman, pearson = result["quality"]
    assert spearman["value"] == pytest.approx(stats.spearmanr(cosines, scores).statistic)
    assert pearson["value"] == pytest.approx(stats.pearsonr(cosines, scores).statistic, abs=1e-4)
    assert spearman["interval"][0] < spearman["value"] < spearman["interval"][1]
    assert spearman["difference"] == {"value": 0, "interval": [0, 0]}
    assert [row["value"] for row in result["agreement"]] == pytest.approx([1, 1])
    assert "20 pairs" in succeed("evaluate", file, "--data", data, "--against", file)


def test_a_score_that_is_no_number_is_named(file, fail, tmp_path):
    (data := tmp_path / "sts.csv").write_text("sentence1,sentence2,score\na,b,1\nc,d,n/a\ne,f,3")
    assert "line 3" in fail("evaluate", file, "--data", data, "--against", file)


def test_texts_alone_need_another_file(file, succeed, fail, tmp_path, reranker):
    (data := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    assert "give --against" in fail("evaluate", file, "--data", data)
    assert "top-10 overlap" in succeed("evaluate", file, "--data", data, "--against", file)
    assert "different tasks" in fail("evaluate", file, "--data", data, "--against", reranker)


def test_search_quality_is_the_sources(file, source, search_set, succeed):
    found = read_search_set(search_set, None, None, wants_grades=True)
    relevant = {query: set(row) for query, row in found.grades.items()}
    wanted = InformationRetrievalEvaluator(found.queries, found.documents, relevant)(source)
    result = json.loads(succeed("evaluate", file, "--data", search_set, "--json"))
    assert result["examples"] == 9
    values = [row["value"] for row in result["quality"]]
    assert values == pytest.approx([wanted["cosine_ndcg@10"], wanted["cosine_recall@10"]])


def test_a_reranker_orders_bm25s_candidates_and_grades_are_gains(reranker, search_set, succeed):
    grades = np.random.default_rng(0).integers(4, size=(3, 40))
    rows = (f"q{query} 0 {document} {grade}" for (query, document), grade in np.ndenumerate(grades))
    (search_set / "qrels/dev.tsv").write_text("\n".join(rows))
    found = read_search_set(search_set, "dev", None, wants_grades=True)
    assert [best for (best,) in find_candidates(found, 1)] == ["0", "1", "2"]
    source = CrossEncoder(str(reranker.parent), device="cpu")
    documents = found.documents.values()
    scores = [source.predict([(q, d) for d in documents]) for q in found.queries.values()]
    out = succeed("evaluate", reranker, "--data", search_set, "--split", "dev", "--json")
    wanted = metrics.ndcg_score(grades, scores, k=10)
    assert json.loads(out)["quality"][0]["value"] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("qrels/test.tsv", "q0\t1\t1\nq0\t2", "line 2: it needs"),
        ("qrels/test.tsv", "other\t1\t1", "judges the query 'other'"),
        ("qrels/test.tsv", "q0\tnone\t1", "none of the documents"),
        ("corpus.jsonl", '{"_id": 1, "text": "a"}\n{"_id": "1", "text": "b"}', "repeats the id"),
        ("queries.jsonl", '{"text": "a"}', "record 1 needs an '_id'"),
    ],
)
def test_a_bad_search_set_is_named(file, search_set, fail, name, text, message):
    (search_set / name).write_text(text)
    assert message in fail("evaluate", file, "--data", search_set)


def test_pruning_reports_what_evaluate_does(folder, file, search_set, succeed, tmp_path):
    data = "--data", search_set
    out = succeed("prune", folder, *data, "--eval", search_set, "-o", tmp_path / "out", "--json")
    (ndcg, *_), pruned = json.loads(out)["quality"], tmp_path / "pruned.bwx"
    succeed("export", tmp_path / "out", "-o", pruned)
    out = json.loads(succeed("evaluate", pruned, *data, "--against", file, "--json"))
    row = out["quality"][0]
    assert (ndcg["measure"], ndcg["sparse"], ndcg["dense"]) == (
        row["measure"],
        pytest.approx(row["value"]),
        pytest.approx(row["against"]["value"]),
    )
