import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import normalized_mutual_info_score as nmi

from tests.support.pictures import kind_of, photos
from tests.support.samples import blobs

VECTORS, CLASSES = blobs(spread=0.4)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("vectors.npy", VECTORS)
    pa.csv.write_csv(pa.table({"item": range(300), "label": CLASSES}), "labels.csv")


def columns(file):
    return pq.read_table(file).to_pydict()


@pytest.mark.parametrize("out", ["clusters.parquet", "clusters.csv"])
def test_a_suggestion_is_called_one_and_can_be_scored(lcmd, out):
    code, printed, _ = lcmd("cluster", "vectors.npy", "--out", out)
    assert code == 0 and "6 clusters is a suggestion" in printed
    assert all(name in printed for name in ("Silhouette", "Davies-Bouldin", "Wint"))
    assert "suggestion" not in lcmd("cluster", "vectors.npy", "--out", out, "--clusters", 6)[1]
    scores = json.loads(lcmd("evaluate", out, "--labels", "labels.csv", "--json")[1])
    assert [scores[name] for name in ("nmi", "ari", "f_score", "accuracy")] == pytest.approx(
        [1] * 4
    )
    assert "NMI" in lcmd("evaluate", out, "--labels", "labels.csv")[1]


def test_another_tools_clusters_are_scored_on_the_labelled_items(lcmd, tmp_path):
    (tmp_path / "theirs.csv").write_text("Cluster;Item\nb;7\nb;1\na;2\na;3\nc;unlabelled\n")
    scores = json.loads(lcmd("evaluate", "theirs.csv", "--labels", "labels.csv", "--json")[1])
    assert (scores["items"], scores["labelled"], scores["accuracy"]) == (5, 4, 0.75)


def test_a_model_assigns_new_items_by_their_ids(lcmd, tmp_path):
    lcmd("cluster", "vectors.npy", "--out", "old.parquet", "--clusters", 6, "--model", "model.npz")
    np.save("new.npy", blobs(12, spread=0.4, seed=1)[0])
    (tmp_path / "ids.txt").write_text("\n".join(ids := list("abcdefghijkl")))
    assert (
        lcmd("assign", "model.npz", "new.npy", "--out", "new.parquet", "--ids", "ids.txt")[0] == 0
    )
    assert columns("new.parquet") == {
        "item": ids,
        "cluster": columns("old.parquet")["cluster"][:12],
    }


def test_tables_in_different_orders_are_matched_by_id(lcmd):
    ids, order = np.array([f"é{row}" for row in range(300)]), np.arange(300)[::-1]
    pq.write_table(pa.table({"id": ids, "vector": list(VECTORS[:, :4])}), "a.parquet")
    pq.write_table(pa.table({"id": ids[order], "vector": list(VECTORS[order, 4:])}), "b.parquet")
    lcmd("cluster", "a.parquet", "b.parquet", "--out", "both.parquet", "--clusters", 6)
    np.save("a.npy", VECTORS[:, :4])
    np.save("b.npy", VECTORS[:, 4:])
    lcmd("cluster", "a.npy", "b.npy", "--out", "plain.parquet", "--clusters", 6)
    assert columns("both.parquet") == columns("plain.parquet") | {"item": ids.tolist()}


@pytest.mark.parametrize("method", ["elsc", "graph", "affinity"])
def test_a_store_gives_exemplars_and_names_its_method(lcmd, method):
    lcmd("index", "vectors.npy", "--out", "store")
    options = ["--method", method, "--exemplars", "exemplars.parquet", "--clusters", 6]
    assert (
        f"method: {method}\n" in lcmd("cluster", "store", "--out", "clusters.parquet", *options)[1]
    )
    assert f"6 clusters by {method}" in lcmd("info", "store")[1]
    exemplars, clusters = columns("exemplars.parquet"), columns("clusters.parquet")["cluster"]
    assert (
        [clusters[int(item)] for item in exemplars["item"]] == exemplars["cluster"] == [*range(6)]
    )


def test_items_in_no_cluster_are_counted_and_do_not_score_as_one(lcmd):
    printed = lcmd("cluster", "vectors.npy", "--out", "a.csv", "--clusters", 6, "--min-size", 51)[1]
    assert "0 items in 0 clusters, and 300 in none" in printed
    scores = json.loads(lcmd("evaluate", "a.csv", "--labels", "labels.csv", "--json")[1])
    assert (scores["clusters"], scores["f_score"]) == (0, 0)


def test_a_folder_of_images_is_clustered(lcmd, tmp_path):
    (photos(tmp_path / "photos", each=12) / "broken.png").write_bytes(b"")
    command = ["cluster", "photos", "--out", "out.parquet", "--measure", "colour", "--clusters", 3]
    assert lcmd(*command, "--strict")[0] == 1
    code, _, said = lcmd(*command)
    assert code == 0 and "broken.png" in said
    found = columns("out.parquet")
    assert len(found["item"]) == 36
    assert nmi(list(map(kind_of, found["item"])), found["cluster"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("cluster vectors.npy --out out.txt", "must end in .parquet or .csv"),
        ("cluster missing.npy --out out.csv", "missing.npy: no such file"),
        ("cluster vectors.npy --out out.csv --clusters 301", "vectors.npy: has only 300 distinct"),
        ("cluster vectors.npy --out out.csv --min-size 0", "--min-size"),
        ("cluster vectors.npy --out out.csv --model vectors.npy", "would be overwritten"),
        ("cluster vectors.npy --out labels.csv --ids labels.csv", "would be overwritten"),
        ("cluster vectors.npy --out out.csv --model labels.csv", "is not a model"),
        ("assign model.npz narrow.npy --out out.csv", "narrow.npy: has vectors of width 7, but"),
        ("assign model.npz photos --out out.csv", "photos: holds images"),
        ("assign vectors.npy vectors.npy --out out.csv", "vectors.npy: not a model"),
        ("assign missing.npz vectors.npy --out out.csv", "missing.npz: no such file"),
        ("evaluate labels.csv --labels labels.csv", "cluster"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(lcmd, tmp_path, command, message):
    lcmd("cluster", "vectors.npy", "--out", "old.csv", "--clusters", 6, "--model", "model.npz")
    np.save("narrow.npy", VECTORS[:, :7])
    photos(tmp_path / "photos", each=1)
    code, _, said = lcmd(*command.split())
    assert code == 1 and message in said.splitlines()[-1] and "Traceback" not in said
    assert not (tmp_path / "out.csv").exists()


def test_the_paper_preset_runs_elsc_on_images(lcmd, tmp_path):
    photos(tmp_path / "photos", each=8)
    command = "cluster photos --measure colour --preset paper --consensus cspa --out out.parquet"
    code, printed, _ = lcmd(*command.split(), "--clusters", 3)
    assert code == 0 and "method: elsc" in printed
    found = columns("out.parquet")
    assert nmi(list(map(kind_of, found["item"])), found["cluster"]) > 0.8
